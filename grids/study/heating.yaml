# The defaults on a plant's logs. benchmark_results/scripts/heating.py scores the runs.
seeds: [1, 2]
settings:
  checkpoints_path: runs/heating
  dataset: data/heating.hdf5
  hidden_dim: 64
  max_timesteps: 10_000
blocks:
  - {scripts: cure_td3_bc, seeds: [1, 2, 3], settings: {max_timesteps: [5000, 100_000]}}
  - {scripts: cure_cql}
  - {scripts: mopo, settings: {n_models: 3, model_hidden_dim: 64}}
  - {scripts: moba, seeds: [1, 2, 3], settings: {n_models: 3, model_hidden_dim: 64}}
  - {scripts: moba, presets: memory, settings: {n_models: 3, model_hidden_dim: 64}}
  - {scripts: [mopo, moba], seeds: [1], settings: {n_models: 3, model_hidden_dim: 64, max_timesteps: 100_000}}
