# CURE-TD3+BC's default on narrow data, against cloning and a constant alpha.
scripts: [cure_td3_bc]
configs:
  - replicas/pen_expert
  - replicas/door_expert
  - replicas/hammer_expert
  - replicas/relocate_expert
  - replicas/door_human
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/adroit
  max_timesteps: 100_000
blocks:
  - {}
  - scripts: [td3_bc]
    presets: [presets/bc]
    settings: {max_timesteps: 20_000, eval_freq: 1000}
  - configs: [replicas/door_expert]
    seeds: [1, 2]
    settings: {name: constant, cure_constant_alpha: 2.5}
