# RL Baselines3 Zoo's settings never reached the goal here. These differ in a smaller network, normalized observations,
# 3-step returns, a falling learning rate, and longer bursts: a policy that stands for 32 steps gathers momentum.
seed: 0
total_steps: 120_000
strategy: auto
device: auto
env:
  id: MountainCar-v0
  count: 4
  normalize_observations: true
network:
  hidden: [64, 64]
  activation: relu
agent:
  name: dqn
  gamma: 0.98
  n_step: 3
  batch_size: 128
  replay_size: 10_000
  learning_starts: 1000
  train_every: 128
  updates: 64
  target_period: 600
  epsilon_end: 0.07
  epsilon_steps: 24_000
optimizer:
  learning_rate: 4.0e-3
  schedule: linear
  update_method: adam
  grad_norm_clip: 10
checkpoint:
  every_steps: 100_000
