env: hopper-random-v2

rebrac:
  actor_bc_coef: 0.001
