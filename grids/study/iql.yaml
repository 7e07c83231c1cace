# IQL with its published settings, but small networks and short runs. First: tools/new.py iql iql
scripts: [iql]
configs: [replicas/hopper_medium, replicas/walker2d_medium, replicas/halfcheetah_medium]
seeds: [1]
settings:
  checkpoints_path: runs/iql
  hidden_dim: 64
  max_timesteps: 50_000
  eval_freq: 5000
  n_episodes: 5
  keep_policies: 0
