env: door-human-v1
dataset: data/door_human_demos.hdf5
