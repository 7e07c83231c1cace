# Do MOPO's and MOBA's defaults learn? The networks, the data and the runs are small, to suit two
# cores. The runs on one task share their ensemble.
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
  - {scripts: mopo, configs: hopper_medium, settings: {dataset: data/hopper_medium_fifth.hdf5}}
  - {scripts: mopo, configs: walker2d_medium, settings: {dataset: data/walker2d_medium_fifth.hdf5}}
  - {scripts: mopo, configs: halfcheetah_medium, settings: {dataset: data/halfcheetah_medium_fifth.hdf5}}
  - {scripts: mopo, configs: hopper_medium_expert, settings: {dataset: data/hopper_medium_expert_fifth.hdf5}}
  - {scripts: mopo, configs: stand_ins/hopper_mixed}
  - {scripts: moba, configs: hopper_medium, presets: small_moba, settings: {dataset: data/hopper_medium_fifth.hdf5}}
  - {scripts: moba, configs: walker2d_medium, presets: small_moba, settings: {dataset: data/walker2d_medium_fifth.hdf5}}
  - {scripts: moba, configs: halfcheetah_medium, presets: small_moba, settings: {dataset: data/halfcheetah_medium_fifth.hdf5}}
