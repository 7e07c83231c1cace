env: hopper-medium-v2
dataset: data/hopper_medium.hdf5
max_timesteps: 120_000
eval_freq: 3000
