env: hopper-medium-v2

cql:
  normalize_reward: true
