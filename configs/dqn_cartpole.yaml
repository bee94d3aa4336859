# RL Baselines3 Zoo's settings end below 475 on many seeds. These add double Q-learning, 5-step returns and a falling
# learning rate, on a smaller network.
seed: 0
total_steps: 50_000
strategy: auto
device: auto
env:
  id: CartPole-v1
  count: 4
network:
  hidden: [64, 64]
  activation: relu
agent:
  name: dqn
  double: true
  n_step: 5
  batch_size: 64
  replay_size: 100_000
  learning_starts: 1000
  train_every: 256
  updates: 128
  target_period: 10
  epsilon_end: 0.04
  epsilon_steps: 8000
optimizer:
  learning_rate: 2.3e-3
  schedule: linear
  update_method: adam
  grad_norm_clip: 10
checkpoint:
  every_steps: 100_000
