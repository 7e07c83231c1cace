# Do MOPO and MOBA learn? Runs on one task with as many members share their ensemble.
presets: [presets/laptop]
seeds: [1, 2]
settings:
  checkpoints_path: runs/model_based
  model_seed: 0
  n_episodes: 5
blocks:
  - scripts: [mopo]
    configs: [halfcheetah_medium]
    settings: {dataset: &halfcheetah data/halfcheetah_medium_replica.hdf5, eval_freq: 7500}
  - scripts: [moba]
    configs: [halfcheetah_medium]
    settings: {dataset: *halfcheetah, n_models: 14, max_timesteps: 50_000, eval_freq: 1250}
  - scripts: [mopo]
    configs: [hopper_medium]
    seeds: [3, 4]  # 1 and 2 showed the need for this config's settings, so they cannot test them
    settings: {dataset: &hopper data/hopper_medium_replica.hdf5, max_timesteps: 500_000, eval_freq: 12_500}
  - scripts: [moba]
    configs: [hopper_medium]
    settings: {dataset: *hopper, n_models: 14, eval_freq: 2500}
  - scripts: [moba]
    configs: [hopper_medium]
    settings: {dataset: *hopper, n_models: 14, eval_freq: 2500, penalty: coverage, name: moba_coverage}
  - scripts: [moba]
    configs: [hopper_medium]
    settings: {dataset: *hopper, n_models: 14, eval_freq: 2500, penalty: fixed, name: moba_fixed}
