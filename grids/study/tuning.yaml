# The level of CURE-TD3+BC's cloning weight, on the seed that is kept for tuning.
scripts: [cure_td3_bc]
configs:
  - replicas/hopper_medium
  - replicas/hopper_medium_expert
  - replicas/walker2d_medium
  - replicas/halfcheetah_medium
seeds: [0]
settings:
  checkpoints_path: runs/tuning
  max_timesteps: 200_000
  n_episodes: 5
blocks:
  - settings: {name: level_0.5, cure_level: 0.5}
  - settings: {name: level_1.5, cure_level: 1.5}
  - settings: {name: level_3, cure_level: 3}
  - settings: {name: level_6, cure_level: 6}
