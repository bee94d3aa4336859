# MinAtar's own DQN: an update per frame. Needs `pip install minatar`, which is GPL.
seed: 0
total_steps: 1_000_000
strategy: auto
device: auto
env:
  id: MinAtar/Breakout-v0
  count: 8
network:
  conv: minatar
  hidden: [128]
  activation: relu
agent:
  name: dqn
  batch_size: 32
  replay_size: 100_000
  learning_starts: 5000
  train_every: 8
  updates: 8
  target_period: 1000
  epsilon_end: 0.1
  epsilon_steps: 100_000
optimizer:
  learning_rate: 2.5e-4
  update_method: rmsprop
  update_method_args: {rho: 0.95, epsilon: 0.01, epsilon_outside: true, centered: true}
checkpoint:
  every_steps: 100_000
log:
  every_steps: 20_000
eval:
  episodes: 100
