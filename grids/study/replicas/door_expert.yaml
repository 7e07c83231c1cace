env: door-expert-v1
dataset: data/door_expert_replica.hdf5
