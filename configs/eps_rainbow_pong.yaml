# Rainbow with epsilon-greedy exploration. Adam's epsilon is 0.005 over the batch size.
seed: 0
total_steps: 10_000_000
strategy: auto
device: auto
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0.0}  # No sticky actions, as in the papers.
  count: 4
network:
  conv: nature
  hidden: [512]
  activation: relu
agent:
  name: dqn
  batch_size: 32
  replay_size: 1_000_000
  train_every: 4
  updates: 1
  learning_starts: 20_000
  target_period: 8000
  categorical: true
  double: true
  dueling: true
  n_step: 3
  prioritized: true
  priority_alpha: 0.6
  epsilon_end: 0.01
  epsilon_steps: 62_500
optimizer:
  learning_rate: 6.25e-5
  update_method: adam
  update_method_args: {epsilon: 1.5625e-4}
  grad_norm_clip: 10
checkpoint:
  every_steps: 1_000_000
log:
  every_steps: 20_000
eval:
  episodes: 10
