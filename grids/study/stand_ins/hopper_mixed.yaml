env: hopper-medium-replay-v2
dataset: data/hopper_mixed.hdf5
