# purejaxql's settings. Needs the extra `gymnax`.
seed: 0
total_steps: 4_000_000
strategy: auto
device: auto
env:
  id: gymnax/Breakout-MinAtar
  count: 128
network:
  conv: minatar
  hidden: [128]
  activation: relu
agent:
  name: pqn
  rollout_steps: 32
  epochs: 2
  minibatch_size: 128
  q_lambda: 0.65
  epsilon_end: 0.05
  epsilon_steps: 400_000
optimizer:
  learning_rate: 5.0e-4
  schedule: linear
  update_method: radam
  grad_norm_clip: 10
checkpoint:
  every_steps: 1_000_000
log:
  every_steps: 100_000
eval:
  episodes: 100
