# K-FAC's settings are the defaults, but for fewer decompositions.
seed: 0
total_steps: 200_000
strategy: auto
device: auto
env:
  id: CartPole-v1
  count: 8
  normalize_rewards: true  # Otherwise the critic uses up the trust region.
network:
  hidden: [64, 64]
  activation: tanh
agent:
  name: acktr
  rollout_steps: 20
  entropy_coef: 0.0
  kfac:
    kfac_update: 10
optimizer:
  learning_rate: 0.25
  schedule: linear
checkpoint:
  every_steps: 50_000
