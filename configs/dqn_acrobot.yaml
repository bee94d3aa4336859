# Settings from RL Baselines3 Zoo.
seed: 0
total_steps: 100_000
strategy: auto
device: auto
env:
  id: Acrobot-v1
  count: 4
network:
  hidden: [256, 256]
  activation: relu
agent:
  name: dqn
  batch_size: 128
  replay_size: 50_000
  learning_starts: 0
  train_every: 4
  updates: 4
  target_period: 250
  epsilon_end: 0.1
  epsilon_steps: 12_000
optimizer:
  learning_rate: 6.3e-4
  update_method: adam
  grad_norm_clip: 10
checkpoint:
  every_steps: 100_000
