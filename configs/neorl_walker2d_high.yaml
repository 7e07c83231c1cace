env: neorl-walker2d-high-v3

mopo:
  rollout_length: 1
  penalty_coef: 2

moba:
  penalty_coef: 2
