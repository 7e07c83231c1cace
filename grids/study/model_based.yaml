# Do MOPO and MOBA learn? On each task, all runs share one ensemble of 7.
presets: [presets/laptop]
seeds: [1, 2]
settings:
  checkpoints_path: runs/model_based
  model_seed: 0
  n_episodes: 5
blocks:
  - scripts: [mopo]
    configs: [halfcheetah_medium]
    settings: {dataset: data/halfcheetah_medium_replica.hdf5, eval_freq: 7500}
  - scripts: [moba]
    configs: [halfcheetah_medium]
    settings: {dataset: data/halfcheetah_medium_replica.hdf5, eval_freq: 1250}
  - scripts: [mopo]
    configs: [hopper_medium]
    settings: {dataset: data/hopper_medium_replica.hdf5, max_timesteps: 100_000, eval_freq: 2500}
  - scripts: [moba]
    configs: [hopper_medium]
    settings: {dataset: data/hopper_medium_replica.hdf5, eval_freq: 1250}
