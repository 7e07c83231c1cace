env: halfcheetah-medium-v2
dataset: data/halfcheetah_medium_replica.hdf5

rebrac:
  actor_bc_coef: 0.001
