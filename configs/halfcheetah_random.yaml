env: halfcheetah-random-v2

rebrac:
  actor_bc_coef: 0.001
  critic_bc_coef: 0.1
