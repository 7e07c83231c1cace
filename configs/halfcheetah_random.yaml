env: halfcheetah-random-v2

mopo:
  penalty_coef: 0.5

moba:
  penalty_coef: 0.5
