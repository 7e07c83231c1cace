# Do MOPO and MOBA learn? They share one ensemble of 7, whose fit is cut off before its early stop.
configs: [halfcheetah_medium]
seeds: [1]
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
    settings: {max_timesteps: 40_000, eval_freq: 1000, batch_size: 40}
  - scripts: [moba]  # as many steps of the model, in rollouts a tenth as long
    settings:
      name: moba_short
      max_timesteps: 40_000
      eval_freq: 1000
      batch_size: 40
      rollout_length: 10
      rollout_batch_size: 20_000
