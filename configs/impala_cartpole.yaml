seed: 0
total_steps: 300_000
strategy: auto
device: auto
env:
  id: CartPole-v1
  count: 16
  actor_learner: true
  normalize_rewards: true
network:
  hidden: [64, 64]
  activation: tanh
agent:
  name: impala
  rollout_steps: 20
  entropy_coef: 0.001
optimizer:
  learning_rate: 2.0e-3
  schedule: linear
  update_method: adam
  grad_norm_clip: 0.5
checkpoint:
  every_steps: 100_000
