env: halfcheetah-medium-expert-v2

cure_td3_bc:
  min_alpha: 0.5

cure_cql:
  min_alpha: 0.5

mopo:
  normalize: false
  penalty_coef: 2.5

moba:
  normalize: false
  penalty_coef: 0.5
