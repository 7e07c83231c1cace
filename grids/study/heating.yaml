# CURE-TD3+BC's default on a plant's logs. benchmark_results/scripts/heating.py scores the runs.
scripts: [cure_td3_bc]
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/heating
  dataset: data/heating.hdf5
  hidden_dim: 64
  max_timesteps: [5000, 100_000]
