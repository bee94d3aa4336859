# Settings from RL Baselines3 Zoo.
seed: 0
total_steps: 120_000
strategy: auto
device: auto
env:
  id: MountainCar-v0
  count: 4
network:
  hidden: [256, 256]
  activation: relu
agent:
  name: dqn
  gamma: 0.98
  batch_size: 128
  replay_size: 10_000
  learning_starts: 1000
  train_every: 16
  updates: 8
  target_period: 600
  epsilon_end: 0.07
  epsilon_steps: 24_000
optimizer:
  learning_rate: 4.0e-3
  update_method: adam
  grad_norm_clip: 10
checkpoint:
  every_steps: 100_000
