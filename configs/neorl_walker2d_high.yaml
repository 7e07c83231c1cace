env: neorl-walker2d-high-v3

mopo:
  normalize: false
  rollout_length: 1
  penalty_coef: 2

moba:
  normalize: false
  penalty_coef: 2
