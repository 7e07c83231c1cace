# The CURE paper's ablations, one setting at a time, beside the paper's own settings.
scripts: [cure_cql]
configs: [walker2d_medium_replay]
presets: [presets/paper]
seeds: [0, 1, 2, 3]
settings:
  checkpoints_path: runs/cure_ablations
blocks:
  - scripts: [cql, cure_cql, td3_bc, cure_td3_bc]
  - settings: {bootstrap: false}
  - settings: {n_critics: [2, 3, 7, 9]}
  - settings: {max_alpha: [2, 10, 15]}
  - scripts: [cure_td3_bc]
    settings: {max_alpha: [1, 2.5]}
  - settings: {cure_threshold: false}
  - settings: {cure_quantile: [0.6, 0.7, 0.8]}
  - settings: {cure_stability_weight: [0, 0.5, 1]}
  - scripts: [cql, td3_bc]
    settings: {n_critics: 5}
  - scripts: [cure_cql, cure_td3_bc]  # Table 2
    configs: [halfcheetah_medium, hopper_medium_replay, hopper_medium_expert, walker2d_medium_expert, halfcheetah_medium_expert]
    settings: {min_alpha: 0, max_alpha: 50, checkpoints_path: runs/cure_table2}
