env: hopper-medium-replay-v2
dataset: data/hopper_small.hdf5
