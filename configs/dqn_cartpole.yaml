# RL Baselines3 Zoo's settings end below 475 on many seeds. These have double Q-learning, a falling learning rate and a
# smaller network. Long returns, a far horizon and lasting exploration let the values see the cart drift off the track.
seed: 0
total_steps: 80_000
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
  gamma: 0.997
  double: true
  n_step: 20
  huber: null
  batch_size: 128
  replay_size: 100_000
  learning_starts: 1000
  train_every: 256
  updates: 64
  target_period: 256
  epsilon_end: 0.2
  epsilon_steps: 8000
optimizer:
  learning_rate: 2.3e-3
  schedule: linear
  update_method: adam
  grad_norm_clip: 10
checkpoint:
  every_steps: 100_000
