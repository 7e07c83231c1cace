env: hopper-medium-replay-v2

rebrac:
  actor_bc_coef: 0.05
  critic_bc_coef: 0.5
