# a2c_cartpole's network and rule, with rollouts that are played while the learner works on the one before.
seed: 0
total_steps: 300_000
strategy: auto
device: auto
env:
  id: CartPole-v1
  count: 32
  actor_learner: true
  normalize_rewards: true
network:
  hidden: [64, 64]
  activation: tanh
agent:
  name: impala
  rollout_steps: 8
  minibatches: 4
  entropy_coef: 0
optimizer:
  learning_rate: 1.0e-3
  schedule: linear
  update_method: rmsprop
  update_method_args: {rho: 0.99, epsilon: 1.0e-5, epsilon_outside: true}
  grad_norm_clip: 0.5
checkpoint:
  every_steps: 100_000
log:
  every_steps: 5000
