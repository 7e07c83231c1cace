# The tries for the preset, two for each method, on seed 0 alone. The preset is the one with the best mean final score
# among those that never diverge. In Eq. 4's units, each method's second try gives cloning a weight near 8 on hopper.
configs: [stand_ins/hopper_medium, stand_ins/hopper_mixed, stand_ins/halfcheetah_medium]
seeds: [0]
settings:
  checkpoints_path: runs/tuning
  critic_layer_norm: true
blocks:
  - scripts: [cure_td3_bc]
    settings: {name: cure_norm}
  - scripts: [cure_td3_bc]
    settings: {name: cure_norm_firm, min_alpha: 0.4, max_alpha: 20, alpha: 10}
  - scripts: [td3_bc]
    settings: {name: td3_bc_norm}
  - scripts: [td3_bc]
    settings: {name: td3_bc_norm_loose, alpha: 10}
