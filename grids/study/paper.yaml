# Does the paper's CURE-TD3+BC beat TD3+BC, and is it the adaptivity that does?
configs: {hopper_medium: data/hopper_medium.hdf5}
presets: [presets/paper]
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/paper
  max_timesteps: 120_000
  eval_freq: 3000
blocks:
  - scripts: [cure_td3_bc]
    configs: &both {hopper_medium: data/hopper_medium.hdf5, walker2d_medium: data/walker2d_medium.hdf5}
    settings: {name: cure_norm, critic_layer_norm: true}
  - scripts: [cure_td3_bc]  # 2 is cure_norm's mean alpha on seed 0: 2.02 on hopper, 2.07 on halfcheetah
    settings: {name: constant_norm, critic_layer_norm: true, cure_constant_alpha: 2}
  - scripts: [cure_td3_bc]
    settings: {name: cure}
  - scripts: [td3_bc]
    settings: {name: td3_bc_norm, critic_layer_norm: true}
  - scripts: [td3_bc]
    configs: *both
  - scripts: [cure_td3_bc]  # 5 is alpha's upper bound
    configs: *both
    settings: {name: ceiling_norm, critic_layer_norm: true, cure_constant_alpha: 5}
