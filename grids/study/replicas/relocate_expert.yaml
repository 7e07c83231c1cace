env: relocate-expert-v1
dataset: data/relocate_expert_replica.hdf5
