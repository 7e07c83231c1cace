env: hopper-medium-v2

cql:
  normalize_reward: true

mopo:
  penalty_coef: 5

moba:
  penalty_coef: 15
