env: walker2d-medium-replay-v2

rebrac:
  actor_bc_coef: 0.05
