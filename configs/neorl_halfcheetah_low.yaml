env: neorl-halfcheetah-low-v3

moba:
  penalty_coef: 2
