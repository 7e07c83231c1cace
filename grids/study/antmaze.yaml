# CURE-TD3+BC's default on sparse rewards, against cloning and a constant alpha.
scripts: [cure_td3_bc]
configs:
  antmaze_umaze: data/antmaze_umaze_replica.hdf5
  antmaze_medium_play: data/antmaze_medium_play_replica.hdf5
  antmaze_large_play: data/antmaze_large_play_replica.hdf5
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/antmaze
  max_timesteps: 200_000
  eval_freq: 10_000
  n_episodes: 10
blocks:
  - {}
  - scripts: [td3_bc]
    presets: [presets/bc]
    settings: {max_timesteps: 20_000, eval_freq: 1000, n_episodes: 5}
  - configs:
      antmaze_medium_play: data/antmaze_medium_play_replica.hdf5
    seeds: [1, 2]
    settings: {name: constant, cure_constant_alpha: 2.5}
