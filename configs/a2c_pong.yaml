# A2C on the small CNN.
seed: 0
total_steps: 10_000_000
strategy: auto
device: auto
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0.0}  # No sticky actions, as in the papers.
  count: 16
network:
  conv: small
  hidden: [256]
  activation: relu
  shared: true
agent:
  name: a2c
  rollout_steps: 5
  gae_lambda: 1.0
  entropy_coef: 0.01
  value_coef: 0.25
optimizer:
  learning_rate: 7.0e-4
  schedule: linear
  update_method: rmsprop
  update_method_args: {rho: 0.99, epsilon: 1.0e-5, epsilon_outside: true}
  grad_norm_clip: 0.5
checkpoint:
  every_steps: 1_000_000
log:
  every_steps: 20_000
eval:
  episodes: 10
