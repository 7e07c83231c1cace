env: neorl-halfcheetah-high-v3

mopo:
  penalty_coef: 2

moba:
  penalty_coef: 2
