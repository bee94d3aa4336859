# CartPole's settings do poorly on Pendulum. This looks for better ones, and compares the two on fresh seeds.
base: ../ppo_cartpole.yaml
set:
  env.id: Pendulum-v1
  total_steps: 100_000
  eval: {every_steps: 25_000, episodes: 10}
search:
  budget: 40
  keys:
    optimizer.learning_rate: {log_uniform: [1.0e-4, 1.0e-2]}
    agent.gamma: {uniform: [0.85, 0.995]}
    agent.gae_lambda: {uniform: [0.7, 1.0]}
    agent.clip: {uniform: [0.1, 0.4]}
    agent.value_coef: {log_uniform: [0.01, 1.0]}
    agent.initial_log_std: {uniform: [-2.0, 0.5]}
  fresh_seeds: 10
  baseline: true
seeds: 3
