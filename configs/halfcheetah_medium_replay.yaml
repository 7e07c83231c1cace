env: halfcheetah-medium-replay-v2

rebrac:
  critic_bc_coef: 0.001
