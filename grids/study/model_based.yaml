# Do MOPO's and MOBA's defaults learn? The networks, the data and the runs are small, to suit two
# cores. The runs on one task share their ensemble.
scripts: [mopo, moba]
seeds: [1]
settings:
  checkpoints_path: runs/model_based
  n_models: 3
  model_hidden_dim: 128
  hidden_dim: 64
  max_timesteps: 20_000
  eval_freq: 2000
  n_episodes: 5
  keep_policies: 0
blocks:
  - {configs: hopper_medium, settings: &hopper {dataset: data/hopper_medium_fifth.hdf5}}
  - {configs: walker2d_medium, settings: {dataset: data/walker2d_medium_fifth.hdf5}}
  - {configs: halfcheetah_medium, settings: &cheetah {dataset: data/halfcheetah_medium_fifth.hdf5}}
  - {configs: hopper_medium_expert, settings: {dataset: data/hopper_medium_expert_fifth.hdf5}}
  - {configs: stand_ins/hopper_mixed}
  - {scripts: moba, configs: neorl_halfcheetah_medium, settings: {dataset: data/neorl_halfcheetah.hdf5}}
  - {scripts: moba, configs: hopper_medium, presets: memory, settings: *hopper}
  - {scripts: moba, configs: halfcheetah_medium, presets: memory, settings: *cheetah}
  # At these coefficients, MOBA's final policy gets the same mean penalty as with its own lambda.
  - scripts: moba
    configs: hopper_medium
    settings: {name: fixed, penalty: fixed, penalty_coef: 0.8, dataset: data/hopper_medium_fifth.hdf5}
  - scripts: moba
    configs: walker2d_medium
    settings: {name: fixed, penalty: fixed, penalty_coef: 0.9, dataset: data/walker2d_medium_fifth.hdf5}
  - scripts: moba
    configs: halfcheetah_medium
    settings: {name: fixed, penalty: fixed, penalty_coef: 0.95, dataset: data/halfcheetah_medium_fifth.hdf5}
