env: hopper-medium-v2

cql:
  normalize_reward: true

mopo:
  normalize: false
  penalty_coef: 5

moba:
  normalize: false
  penalty_coef: 15
