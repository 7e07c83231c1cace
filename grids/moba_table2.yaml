# The MOBA paper's Table 2, on D4RL. The paper does not say how many seeds it used.
# MOPO's values are OfflineRL-Kit's, and ours on random data. MOBA's are MOREC's, but for
# halfcheetah medium, where its 0.5 learns late.
presets: [presets/paper]
seeds: [0, 1, 2, 3]
settings:
  checkpoints_path: runs/moba_table2
blocks:
  - scripts: mopo
    configs: [walker2d_random]
    settings: {penalty_coef: 1, rollout_length: 1}
  - scripts: mopo
    configs: [walker2d_medium_replay]
    settings: {penalty_coef: 2.5, rollout_length: 1}
  - scripts: mopo
    configs: [halfcheetah_random, halfcheetah_medium, halfcheetah_medium_replay, walker2d_medium]
    settings: {penalty_coef: 0.5}
  - scripts: mopo
    configs: [hopper_medium_replay]
    settings: {penalty_coef: 2.5}
  - scripts: mopo
    configs: [hopper_random, hopper_medium]
    settings: {penalty_coef: 5}
  - scripts: moba
    configs: [walker2d_medium_replay]
    settings: {penalty_coef: 0.25}
  - scripts: moba
    configs: [halfcheetah_random, halfcheetah_medium_replay, walker2d_medium]
    settings: {penalty_coef: 0.5}
  - scripts: moba
    configs: [walker2d_random]
    settings: {penalty_coef: 1}
  - scripts: moba
    configs: [halfcheetah_medium]
    settings: {penalty_coef: 2}
  - scripts: moba
    configs: [hopper_random]
    settings: {penalty_coef: 10}
  - scripts: moba
    configs: [hopper_medium, hopper_medium_replay]
    settings: {penalty_coef: 15}
