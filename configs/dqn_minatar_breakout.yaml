# MinAtar's own network, with 3-step returns, Adam and a quarter of the updates. Needs `pip install minatar` (GPL).
seed: 0
total_steps: 500_000
strategy: auto
device: auto
env:
  id: MinAtar/Breakout-v0
  count: 16
network:
  conv: minatar
  hidden: [128]
  activation: relu
agent:
  name: dqn
  batch_size: 32
  replay_size: 100_000
  learning_starts: 5000
  train_every: 32
  updates: 8
  target_period: 1000
  n_step: 3
  epsilon_end: 0.1
  epsilon_steps: 100_000
optimizer:
  learning_rate: 5.0e-4
  schedule: linear
  update_method: adam
  update_method_args: {epsilon: 3.125e-4}
checkpoint:
  every_steps: 100_000
log:
  every_steps: 20_000
eval:
  episodes: 100
