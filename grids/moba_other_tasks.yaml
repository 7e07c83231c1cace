# The tasks that the MOBA paper leaves out, with values from the same sources as its tables'.
presets: [presets/paper]
seeds: [0, 1, 2, 3]
settings:
  checkpoints_path: runs/moba_other_tasks
blocks:
  - scripts: mopo
    configs: [neorl_walker2d_high]
    settings: {penalty_coef: 2, rollout_length: 1}
  - scripts: mopo
    configs: [walker2d_medium_expert]
    settings: {penalty_coef: 2.5, rollout_length: 1}
  - scripts: mopo
    configs: [neorl_halfcheetah_high]
    settings: {penalty_coef: 2}
  - scripts: mopo
    configs: [halfcheetah_medium_expert]
    settings: {penalty_coef: 2.5}
  - scripts: mopo
    configs: [hopper_medium_expert, neorl_hopper_high]
    settings: {penalty_coef: 5}
  - scripts: moba
    configs: [halfcheetah_medium_expert]
    settings: {penalty_coef: 0.5}
  - scripts: moba
    configs: [walker2d_medium_expert]
    settings: {penalty_coef: 1}
  - scripts: moba
    configs: [neorl_halfcheetah_high, neorl_walker2d_high]
    settings: {penalty_coef: 2}
  - scripts: moba
    configs: [hopper_medium_expert]
    settings: {penalty_coef: 15}
  - scripts: moba
    configs: [neorl_hopper_high]
    settings: {penalty_coef: 20}
