# 16 random settings, with 3 seeds each. A larger `samples` keeps these and adds more.
base: ../a2c_cartpole.yaml
set:
  total_steps: 100_000
  env.normalize_rewards: false
  optimizer.schedule: constant
random:
  samples: 16
  keys:
    optimizer.learning_rate: {log_uniform: [1.0e-4, 1.0e-2]}
    agent.gae_lambda: {uniform: [0.8, 1.0]}
    agent.rollout_steps: {choice: [5, 16, 32]}
seeds: [0, 1, 2]
ranks: 1
