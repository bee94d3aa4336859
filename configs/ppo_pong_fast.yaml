# PPO with few steps to a good score. The settings follow rl_games' for Pong: standardized pixels and values, ELU, and a
# learning rate that follows the KL divergence. Nothing depends on total_steps, so a run can be made longer.
seed: 0
total_steps: 800_000
strategy: auto
device: auto
env:
  id: ALE/Pong-v5
  kwargs: {repeat_action_probability: 0.0}  # No sticky actions, as in the papers.
  count: 48
  normalize_observations: true
network:
  conv: nature
  conv_activation: elu
  hidden: [512]
  activation: elu
  shared: true
agent:
  name: ppo
  rollout_steps: 128
  minibatch_size: 768
  epochs: 3
  gamma: 0.999
  clip: 0.2
  entropy_coef: 0.01
  desired_kl: 0.01
  normalize_values: true
optimizer:
  learning_rate: 3.0e-4
  update_method: adam
  update_method_args: {epsilon: 1.0e-8, epsilon_after_correction: true}
  grad_norm_clip: 10
checkpoint:
  every_steps: 100_000
log:
  every_steps: 12_000
eval:
  episodes: 30
