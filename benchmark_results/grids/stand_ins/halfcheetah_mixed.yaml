env: halfcheetah-medium-replay-v2
dataset: data/halfcheetah_mixed.hdf5
