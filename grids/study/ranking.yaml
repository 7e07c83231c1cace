# Policies of mixed quality for tools/rank.py, beside the ReBRAC runs of rebrac.yaml.
scripts: [td3_bc]
configs: [replicas/hopper_medium, replicas/walker2d_medium]
seeds: [1]
settings:
  checkpoints_path: runs/ranking
  alpha: [2.5, 25]
  max_timesteps: 30_000
  eval_freq: 3000
