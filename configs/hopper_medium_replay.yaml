env: hopper-medium-replay-v2

mopo:
  normalize: false
  penalty_coef: 2.5

moba:
  normalize: false
  penalty_coef: 15
