# PPO on the Nature CNN.
seed: 0
total_steps: 10_000_000
strategy: auto
device: auto
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0.0}  # No sticky actions, as in the papers.
  count: 8
network:
  conv: nature
  hidden: [512]
  activation: relu
  shared: true
agent:
  name: ppo
  rollout_steps: 128
  minibatch_size: 256
  epochs: 4
  clip: 0.1
  clip_schedule: linear
  entropy_coef: 0.01
optimizer:
  learning_rate: 2.5e-4
  schedule: linear
  update_method: adam
  update_method_args: {epsilon: 1.0e-5, epsilon_after_correction: true}
  grad_norm_clip: 0.5
checkpoint:
  every_steps: 1_000_000
log:
  every_steps: 20_000
eval:
  episodes: 10
