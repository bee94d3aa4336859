# ACKTR on the small CNN.
seed: 0
total_steps: 10_000_000
strategy: auto
device: auto
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0.0}  # No sticky actions, as in the papers.
  count: 32
network:
  conv: small
  hidden: [256]
  activation: relu
  shared: true
agent:
  name: acktr
  rollout_steps: 20
  entropy_coef: 0.01
  value_coef: 0.5
  kfac:
    kfac_update: 10
    channel_factorization: true  # The dense layer has 2,592 inputs: 81 positions of 32 channels.
optimizer:
  learning_rate: 0.25
  schedule: linear
checkpoint:
  every_steps: 1_000_000
log:
  every_steps: 20_000
eval:
  episodes: 10
