env: neorl-walker2d-medium-v3

mopo:
  normalize: false
  penalty_coef: 5

moba:
  normalize: false
  penalty_coef: 2
