# Continuous actions.
seed: 0
total_steps: 200_000
strategy: auto
device: auto
env:
  id: Pendulum-v1
  count: 8
  normalize_observations: true
  normalize_rewards: true
network:
  hidden: [64, 64]
  activation: tanh
agent:
  name: ppo
  rollout_steps: 256
  minibatch_size: 64
  epochs: 10
  gamma: 0.9
  gae_lambda: 0.95
optimizer:
  learning_rate: 1.0e-3
  schedule: linear
  update_method: adam
  update_method_args: {epsilon: 1.0e-5, epsilon_after_correction: true}
  grad_norm_clip: 0.5
checkpoint:
  every_steps: 100_000
