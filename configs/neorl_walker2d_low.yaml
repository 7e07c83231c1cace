env: neorl-walker2d-low-v3

mopo:
  rollout_length: 1
  penalty_coef: 5

moba:
  penalty_coef: 2
