env: hopper-random-v2

mopo:
  normalize: false
  penalty_coef: 5

moba:
  normalize: false
  penalty_coef: 10
