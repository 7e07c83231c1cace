env: walker2d-random-v2

rebrac:
  critic_bc_coef: 0
