env: halfcheetah-medium-v2

mopo:
  normalize: false
  penalty_coef: 0.5

moba:
  normalize: false
  penalty_coef: 2
