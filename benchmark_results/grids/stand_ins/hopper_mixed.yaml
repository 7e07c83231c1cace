env: hopper-medium-replay-v2
dataset: data/hopper_mixed.hdf5
max_timesteps: 120_000
eval_freq: 3000
