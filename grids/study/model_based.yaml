# Do MOPO and MOBA learn? They share one ensemble of 7, whose fit is cut off before its early stop.
configs: [halfcheetah_medium]
settings:
  checkpoints_path: runs/model_based
  dataset: data/halfcheetah_medium_replica.hdf5
  n_models: 7
  model_seed: 0
  model_max_passes: 45
  n_episodes: 5
blocks:
  - scripts: [mopo]
    seeds: [1, 2]
    settings: {max_timesteps: 100_000, eval_freq: 2500}
  - scripts: [moba]  # 40 windows of 10 steps, where the default has 256
    seeds: [1]
    settings: {max_timesteps: 60_000, eval_freq: 1500, batch_size: 40}
