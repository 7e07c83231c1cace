env: walker2d-medium-v2
dataset: data/walker2d_medium_replica.hdf5
