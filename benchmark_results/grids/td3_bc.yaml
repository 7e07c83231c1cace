# Does CURE-TD3+BC beat TD3+BC, and is it the adaptivity that does?
configs: [stand_ins/hopper_medium]
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/td3_bc
blocks:
  - scripts: [cure_td3_bc]
    settings: {name: cure_norm, critic_layer_norm: true}
  - scripts: [cure_td3_bc]  # 2 is cure_norm's mean alpha on seed 0: 2.02 on hopper, 2.07 on halfcheetah
    settings: {name: constant_norm, critic_layer_norm: true, cure_constant_alpha: 2}
  - scripts: [cure_td3_bc]
    settings: {name: cure}
  - scripts: [td3_bc]
    settings: {name: td3_bc_norm, critic_layer_norm: true}
  - scripts: [td3_bc]
  - scripts: [cure_td3_bc]  # chosen after seeing the constant at 2 fail on seed 1: would CURE's upper bound do as well?
    settings: {name: ceiling_norm, critic_layer_norm: true, cure_constant_alpha: 5}
  - scripts: [cure_td3_bc]  # the preset, which is cure_norm, on a task that had no part in choosing it
    configs: [stand_ins/walker2d_medium]
    presets: [presets/steady]
    settings: {name: cure_norm}
  - scripts: [td3_bc]
    configs: [stand_ins/walker2d_medium]
  - scripts: [cure_td3_bc]  # chosen after seeing the preset's score collapse at times: does the firmer constant hold it?
    configs: [stand_ins/walker2d_medium]
    settings: {name: ceiling_norm, critic_layer_norm: true, cure_constant_alpha: 5}
