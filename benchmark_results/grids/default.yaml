# Does CURE-TD3+BC's default beat TD3+BC? A first check, which default_full.yaml makes in full.
scripts: [td3_bc, cure_td3_bc]
configs: [replicas/hopper_medium, replicas/walker2d_medium]
seeds: [1]
settings:
  checkpoints_path: runs/default
  max_timesteps: 100_000
  eval_freq: 2500
