# Policies of mixed quality for tools/rank.py. The networks are small, to keep the runs short.
seeds: [2]  # the tool's rule was chosen on seeds 0 and 1
settings:
  checkpoints_path: runs/ranking
  hidden_dim: 64
  max_timesteps: 20_000
  eval_freq: 2000
  tau: 0.05
  policy_lr: 1e-3
  qf_lr: 1e-3
blocks:
  - scripts: cure_td3_bc
    configs: &replicas
      hopper_medium: data/hopper_medium_replica.hdf5
      walker2d_medium: data/walker2d_medium_replica.hdf5
      halfcheetah_medium: data/halfcheetah_medium_replica.hdf5
  - {scripts: td3_bc, configs: *replicas, settings: {alpha: [2.5, 25]}}
  - {scripts: cure_td3_bc, settings: {env: Pendulum-v1, dataset: data/pendulum.hdf5, n_episodes: 25}}
  - {scripts: td3_bc, settings: {env: Pendulum-v1, dataset: data/pendulum.hdf5, n_episodes: 25, alpha: [2.5, 25]}}
  - {scripts: cure_td3_bc, settings: {dataset: data/heating.hdf5}}
  - {scripts: td3_bc, settings: {dataset: data/heating.hdf5, alpha: [2.5, 25]}}
