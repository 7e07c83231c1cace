env: hopper-medium-replay-v2

mopo:
  penalty_coef: 2.5

moba:
  penalty_coef: 15
