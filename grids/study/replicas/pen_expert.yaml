env: pen-expert-v1
dataset: data/pen_expert_replica.hdf5
