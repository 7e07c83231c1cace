env: halfcheetah-medium-v2

rebrac:
  actor_bc_coef: 0.001
