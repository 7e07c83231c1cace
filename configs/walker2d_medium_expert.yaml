env: walker2d-medium-expert-v2

cure_td3_bc:
  min_alpha: 0.5

cure_cql:
  min_alpha: 0.5

mopo:
  normalize: false
  rollout_length: 1
  penalty_coef: 2.5

moba:
  normalize: false
