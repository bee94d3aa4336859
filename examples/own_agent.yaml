total_steps: 150_000
env: {id: CartPole-v1, count: 16}
agent: {name: own_agent:Awr, temperature: 1}
optimizer: {learning_rate: 1e-3, schedule: linear}
