# Settings from RL Baselines3 Zoo.
seed: 0
total_steps: 1_000_000
strategy: auto
device: auto
env:
  id: Acrobot-v1
  count: 16
  normalize_observations: true
  normalize_rewards: true
network:
  hidden: [64, 64]
  activation: tanh
agent:
  name: ppo
  rollout_steps: 256
  minibatch_size: 64
  epochs: 4
  gae_lambda: 0.94
optimizer:
  learning_rate: 3.0e-4
  update_method: adam
  update_method_args: {epsilon: 1.0e-5, epsilon_after_correction: true}
  grad_norm_clip: 0.5
checkpoint:
  every_steps: 100_000
