env: halfcheetah-medium-v2
dataset: data/halfcheetah_medium.hdf5
max_timesteps: 80_000  # cut for time: seed 0 levels off by 60,000
eval_freq: 2000
