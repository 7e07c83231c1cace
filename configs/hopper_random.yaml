env: hopper-random-v2

mopo:
  penalty_coef: 5

moba:
  penalty_coef: 10
