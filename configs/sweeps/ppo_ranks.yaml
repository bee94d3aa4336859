# The same global batch on one rank and on two. The report shows what communication and waiting cost.
base: ../ppo_cartpole.yaml
seeds: [0, 1, 2]
ranks: [1, 2]
