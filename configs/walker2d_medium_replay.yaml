env: walker2d-medium-replay-v2

mopo:
  rollout_length: 1
  penalty_coef: 2.5

moba:
  penalty_coef: 0.25
