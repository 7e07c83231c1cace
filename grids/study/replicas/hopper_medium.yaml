env: hopper-medium-v2
dataset: data/hopper_medium_replica.hdf5

cql:
  normalize_reward: true
