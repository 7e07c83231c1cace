# Twelve short runs on random play, for a CPU. docs/sweeps.md has the commands that record the data.
seeds: [0, 1]
settings:
  checkpoints_path: runs/demo_sweep
  max_timesteps: 3000
  eval_freq: 150
  log_freq: 150
  n_episodes: 3
  hidden_dim: 64
  batch_size: 64
  tau: 0.05
  qf_lr: 1e-3
  policy_lr: 1e-3
  compile: false  # these runs take less time than a compile
blocks:
  - scripts: [td3_bc, cure_td3_bc]
    presets: [presets/paper]
    settings: {env: InvertedPendulum-v5, dataset: data/inverted.hdf5}
  - scripts: [td3_bc, cure_td3_bc]
    presets: [presets/paper]
    settings: {env: Pendulum-v1, dataset: data/pendulum.hdf5}
  - scripts: [moba]
    presets: [presets/tiny]
    settings:
      env: InvertedPendulum-v5
      dataset: data/inverted.hdf5
      healthy_low: [-.inf, -0.2, -.inf, -.inf]
      healthy_high: [.inf, 0.2, .inf, .inf]
  - scripts: [moba]
    presets: [presets/tiny]
    settings: {env: Pendulum-v1, dataset: data/pendulum.hdf5}
