# Needs the extra `mujoco`. Beside the published settings: half the width, a higher rate, a shorter horizon and faster
# target networks, all for a short run.
seed: 0
total_steps: 100_000
strategy: auto
device: auto
env:
  id: HalfCheetah-v5
  count: 4
network:
  hidden: [128, 128]
  activation: relu
agent:
  name: td3
  gamma: 0.98
  learning_starts: 5000
  tau: 0.02
optimizer:
  learning_rate: 1.0e-3
  update_method: adam
log:
  every_steps: 10_000
