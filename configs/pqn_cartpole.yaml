# purejaxql's settings, on a smaller network at a higher rate. Rewards are normalized, where it divides them by 10.
seed: 0
total_steps: 500_000
strategy: auto
device: auto
env:
  id: CartPole-v1
  count: 32
  normalize_rewards: true
network:
  hidden: [64, 64]
  activation: relu
agent:
  name: pqn
  rollout_steps: 64
  epochs: 4
  minibatch_size: 128
  q_lambda: 0.95
  epsilon_end: 0.2
  epsilon_steps: 100_000
optimizer:
  learning_rate: 3.0e-4
  schedule: linear
  update_method: radam
  grad_norm_clip: 10
checkpoint:
  every_steps: 100_000
log:
  every_steps: 10_000
