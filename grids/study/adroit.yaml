# CURE-TD3+BC's default on narrow data, against cloning and a constant alpha.
scripts: [cure_td3_bc]
configs:
  pen_expert: data/pen_expert_replica.hdf5
  door_expert: data/door_expert_replica.hdf5
  hammer_expert: data/hammer_expert_replica.hdf5
  relocate_expert: data/relocate_expert_replica.hdf5
  door_human: data/door_human_demos.hdf5
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/adroit
  max_timesteps: 100_000
blocks:
  - {}
  - scripts: [td3_bc]
    presets: [presets/bc]
    settings: {max_timesteps: 20_000, eval_freq: 1000}
  - configs:
      door_expert: data/door_expert_replica.hdf5
    seeds: [1, 2]
    settings: {name: constant, cure_constant_alpha: 2.5}
