env: walker2d-medium-v2
dataset: data/walker2d_medium_replica.hdf5

rebrac:
  actor_bc_coef: 0.05
  critic_bc_coef: 0.1
