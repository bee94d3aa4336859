# A grid: 3 rates x 2 numbers of epochs x 3 seeds.
base: ../ppo_cartpole.yaml
set:
  total_steps: 40_000
grid:
  optimizer.learning_rate: [1.0e-4, 1.0e-3, 1.0e-2]
  agent.epochs: [4, 20]
seeds: [0, 1, 2]
ranks: 1
