env: halfcheetah-medium-replay-v2

mopo:
  penalty_coef: 0.5

moba:
  penalty_coef: 0.5
