env: neorl-walker2d-low-v3

mopo:
  normalize: false
  rollout_length: 1
  penalty_coef: 5

moba:
  normalize: false
  penalty_coef: 2
