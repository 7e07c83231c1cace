env: walker2d-medium-expert-v2
dataset: data/walker2d_medium_expert_replica.hdf5

cure_td3_bc:
  min_alpha: 0.5

cure_cql:
  min_alpha: 0.5
