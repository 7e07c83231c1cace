env: neorl-halfcheetah-medium-v3

mopo:
  normalize: false
  penalty_coef: 2

moba:
  normalize: false
  penalty_coef: 2
