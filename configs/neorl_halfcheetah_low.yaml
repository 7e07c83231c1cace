env: neorl-halfcheetah-low-v3

mopo:
  normalize: false

moba:
  normalize: false
  penalty_coef: 2
