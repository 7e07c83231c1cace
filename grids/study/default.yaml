# CURE-TD3+BC's default on locomotion, against cloning, TD3+BC, a constant alpha and the paper's form.
scripts: [cure_td3_bc]
configs:
  hopper_medium: data/hopper_medium_replica.hdf5
  walker2d_medium: data/walker2d_medium_replica.hdf5
  halfcheetah_medium: data/halfcheetah_medium_replica.hdf5
  hopper_medium_expert: data/hopper_medium_expert_replica.hdf5
  walker2d_medium_expert: data/walker2d_medium_expert_replica.hdf5
  halfcheetah_medium_expert: data/halfcheetah_medium_expert_replica.hdf5
  hopper_medium_replay: data/hopper_mixed.hdf5
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/default
  max_timesteps: 200_000
  n_episodes: 3
blocks:
  - {}
  - scripts: [td3_bc]
    presets: [presets/bc]
    settings: {max_timesteps: 20_000, eval_freq: 1000}
  - scripts: [td3_bc]
    settings: {n_episodes: 5}
  - configs:
      hopper_medium: data/hopper_medium_replica.hdf5
      walker2d_medium: data/walker2d_medium_replica.hdf5
      hopper_medium_replay: data/hopper_mixed.hdf5
    seeds: [1, 2]
    settings: {name: constant, cure_constant_alpha: 2.5}
  - presets: [presets/paper]
    seeds: [1]
    settings: {name: paper, n_episodes: 5}
