# Plain DQN, each of four extensions alone, and all together. Read the lists by column.
base: ../dqn_acrobot.yaml
zip:
  agent.double:      [false, true,  false, false, false, true]
  agent.dueling:     [false, false, true,  false, false, true]
  agent.prioritized: [false, false, false, true,  false, true]
  agent.n_step:      [1,     1,     1,     1,     3,     3]
seeds: [0, 1, 2, 3, 4]
ranks: 1
