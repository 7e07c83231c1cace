env: halfcheetah-medium-v2
dataset: data/halfcheetah_medium_replica.hdf5
