# Settings from RL Baselines3 Zoo, with normalized rewards and a falling learning rate. Without them, some seeds collapse.
seed: 0
total_steps: 500_000
strategy: auto
device: auto
env:
  id: CartPole-v1
  count: 8
  normalize_rewards: true
network:
  hidden: [64, 64]
  activation: tanh
agent:
  name: a2c
  rollout_steps: 5
  gae_lambda: 1.0
optimizer:
  learning_rate: 7.0e-4
  schedule: linear
  update_method: rmsprop
  update_method_args: {rho: 0.99, epsilon: 1.0e-5, epsilon_outside: true}
  grad_norm_clip: 0.5
checkpoint:
  every_steps: 100_000
