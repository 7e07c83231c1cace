env: walker2d-medium-replay-v2

mopo:
  normalize: false
  rollout_length: 1
  penalty_coef: 2.5

moba:
  normalize: false
  penalty_coef: 0.25
