env: hopper-medium-expert-v2

cure_td3_bc:
  min_alpha: 0.5

cure_cql:
  min_alpha: 0.5

rebrac:
  actor_bc_coef: 0.1
