# Policies of mixed quality for tools/rank.py, beside the ReBRAC runs of default.yaml.
seeds: [1]
blocks:
  - scripts: [td3_bc]
    configs: [replicas/hopper_medium, replicas/walker2d_medium]
    settings: {checkpoints_path: runs/ranking, alpha: [2.5, 25], max_timesteps: 30_000, eval_freq: 3000}
  - scripts: [td3_bc]
    settings: &pendulum
      checkpoints_path: runs/ranking
      env: Pendulum-v1
      dataset: data/pendulum.hdf5  # tools/collect.py --env Pendulum-v1 --steps 20000
      hidden_dim: 64
      batch_size: 128
      tau: 0.02
      policy_lr: 1e-3
      qf_lr: 1e-3
      max_timesteps: 15_000
      eval_freq: 1500
      n_episodes: 25
  - scripts: [td3_bc]
    settings: {<<: *pendulum, alpha: 100}
  - scripts: [cure_td3_bc]
    settings: *pendulum
