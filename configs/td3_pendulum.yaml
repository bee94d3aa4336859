# Beside RL Baselines3 Zoo's settings: a smaller network and batch, a higher rate and faster target networks.
seed: 0
total_steps: 10_000
strategy: auto
device: auto
env:
  id: Pendulum-v1
  count: 4
network:
  hidden: [64, 64]
  activation: relu
agent:
  name: td3
  gamma: 0.98
  batch_size: 128
  learning_starts: 1000
  tau: 0.02
optimizer:
  learning_rate: 2.0e-3
  update_method: adam
