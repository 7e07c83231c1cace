# The MOBA paper's Table 1, on NeoRL. The paper does not say how many seeds it used.
# MOPO's values are from NeoRL's search, and MOBA's from MOREC.
presets: [presets/paper]
seeds: [0, 1, 2, 3]
settings:
  checkpoints_path: runs/moba_table1
blocks:
  - scripts: mopo
    configs: [neorl_walker2d_low]
    settings: {penalty_coef: 5, rollout_length: 1}
  - scripts: mopo
    configs: [neorl_halfcheetah_low]
    settings: {penalty_coef: 1}
  - scripts: mopo
    configs: [neorl_halfcheetah_medium]
    settings: {penalty_coef: 2}
  - scripts: mopo
    configs: [neorl_hopper_low, neorl_hopper_medium, neorl_walker2d_medium]
    settings: {penalty_coef: 5}
  - scripts: moba
    configs: [neorl_halfcheetah_low, neorl_halfcheetah_medium, neorl_hopper_low, neorl_walker2d_low, neorl_walker2d_medium]
    settings: {penalty_coef: 2}
  - scripts: moba
    configs: [neorl_hopper_medium]
    settings: {penalty_coef: 20}
