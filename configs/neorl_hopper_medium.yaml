env: neorl-hopper-medium-v3

mopo:
  normalize: false
  penalty_coef: 5

moba:
  normalize: false
  penalty_coef: 20
