# The same on a small task.
#   python tools/collect.py --env Pendulum-v1 --steps 20000 --output data/pendulum.hdf5
seeds: [1]
settings:
  checkpoints_path: runs/ranking
  env: Pendulum-v1
  dataset: data/pendulum.hdf5
  hidden_dim: 64
  batch_size: 128
  tau: 0.02
  policy_lr: 1e-3
  qf_lr: 1e-3
  max_timesteps: 15_000
  eval_freq: 1500
  n_episodes: 25
blocks:
  - scripts: [td3_bc]
    settings: {alpha: [2.5, 100]}
  - scripts: [cure_td3_bc]
    presets: [presets/paper]
    settings: {critic_layer_norm: true}
