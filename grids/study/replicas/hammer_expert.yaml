env: hammer-expert-v1
dataset: data/hammer_expert_replica.hdf5
