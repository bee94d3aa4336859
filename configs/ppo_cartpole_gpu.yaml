# Sized for a GPU: each kernel works on a thousand environments or thousands of samples, and a round has few kernels.
seed: 0
total_steps: 2_000_000
strategy: auto
device: auto
env:
  id: CartPole-v1
  count: 1024
  on_device: true
  normalize_rewards: true
network:
  hidden: [64, 64]
  activation: tanh
agent:
  name: ppo
  rollout_steps: 32
  minibatch_size: 4096
  epochs: 4
  gamma: 0.99
  gae_lambda: 0.95
  clip: 0.2
  entropy_coef: 0.01
optimizer:
  learning_rate: 1.0e-3
  schedule: linear
  update_method: adam
  update_method_args: {epsilon: 1.0e-5, epsilon_after_correction: true}
  grad_norm_clip: 0.5
log:
  every_steps: 100_000
checkpoint:
  every_steps: 100_000_000
