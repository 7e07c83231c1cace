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
    configs: [replicas/hopper_medium, replicas/walker2d_medium, replicas/halfcheetah_medium]
  - {scripts: rebrac, configs: replicas/door_expert}
