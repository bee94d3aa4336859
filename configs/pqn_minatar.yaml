# purejaxql's settings, on a dense network, which trains five times as fast on a CPU. For purejaxql's own, set
# network.conv=minatar and network.hidden=[128]. Needs the extra `gymnax`.
seed: 0
total_steps: 6_000_000
strategy: auto
device: auto
env:
  id: gymnax/Breakout-MinAtar
  count: 128
network:
  hidden: [128, 128]
  activation: relu
agent:
  name: pqn
  rollout_steps: 32
  epochs: 2
  minibatch_size: 128
  q_lambda: 0.65
  epsilon_end: 0.05
  epsilon_steps: 600_000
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
