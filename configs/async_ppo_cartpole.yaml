# Each rank is a worker with these counts; total_steps is global.
seed: 0
total_steps: 100_000
strategy: async
device: auto
env:
  id: CartPole-v1
  count: 8
network:
  hidden: [64, 64]
  activation: tanh
agent:
  name: ppo
  rollout_steps: 32
  minibatch_size: 256
  epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  clip: 0.2
  clip_schedule: linear
optimizer:
  learning_rate: 1.0e-3
  schedule: linear
  update_method: adam
  update_method_args: {epsilon: 1.0e-5, epsilon_after_correction: true}
  grad_norm_clip: 0.5
checkpoint:
  every_steps: 100_000
