# IQL and ReBRAC with their published settings, but small networks and short runs. First write them:
#   python tools/new.py iql iql && python tools/new.py rebrac rebrac
seeds: [1]
settings:
  checkpoints_path: runs/baselines
  hidden_dim: 64
  max_timesteps: 50_000
  eval_freq: 5000
  n_episodes: 5
  keep_policies: 0
blocks:
  - scripts: [iql, rebrac]
    configs:
      hopper_medium: data/hopper_medium_replica.hdf5
      walker2d_medium: data/walker2d_medium_replica.hdf5
      halfcheetah_medium: data/halfcheetah_medium_replica.hdf5
  - {scripts: rebrac, configs: {door_expert: data/door_expert_replica.hdf5}}
