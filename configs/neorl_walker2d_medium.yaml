env: neorl-walker2d-medium-v3

mopo:
  penalty_coef: 5

moba:
  penalty_coef: 2
