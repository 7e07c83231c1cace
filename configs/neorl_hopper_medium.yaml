env: neorl-hopper-medium-v3

mopo:
  penalty_coef: 5

moba:
  penalty_coef: 20
