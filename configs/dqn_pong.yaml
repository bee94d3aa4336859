# DQN with the Atari defaults. The full replay takes 7.1 GB.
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
  learning_starts: 50_000
  target_period: 10_000
  epsilon_end: 0.1
  epsilon_steps: 1_000_000
optimizer:
  learning_rate: 2.5e-4
  update_method: rmsprop
  update_method_args: {rho: 0.95}
checkpoint:
  every_steps: 1_000_000
log:
  every_steps: 20_000
eval:
  episodes: 10
