# CURE-TD3+BC's default against TD3+BC, a constant coefficient, and the paper's settings.
scripts: [cure_td3_bc]
configs:
  - replicas/hopper_medium
  - replicas/walker2d_medium
  - replicas/halfcheetah_medium
  - replicas/hopper_medium_expert
  - replicas/walker2d_medium_expert
  - replicas/halfcheetah_medium_expert
  - stand_ins/hopper_mixed
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/default
  max_timesteps: 200_000
  n_episodes: 5
blocks:
  - scripts: [td3_bc, cure_td3_bc]
  - configs: [stand_ins/hopper_mixed]
    settings: {name: constant, cure_constant_alpha: 2.1}  # the default's mean alpha on this data
  - presets: [presets/paper]
    seeds: [1]
    settings: {name: paper}
