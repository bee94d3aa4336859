total_steps: 120_000
env: {id: CartPole-v1, count: 16}
agent: {name: own_agent:Awr, temperature: 2}
optimizer: {learning_rate: 3e-3, schedule: linear}
