env: walker2d-medium-v2
dataset: data/walker2d_medium.hdf5
max_timesteps: 120_000
eval_freq: 3000
