# The MOBA paper's ablations. Its text does not list the horizons or the ensemble sizes, so those are our choice.
scripts: [moba]
configs: [neorl_walker2d_low]
presets: [presets/paper]
seeds: [0, 1, 2, 3]
settings:
  checkpoints_path: runs/moba_ablations
  penalty_coef: 2
blocks:
  - settings: {fix_epsilon: [false, true], fix_omega: [false, true]}  # Figure 2
  - settings: {n_models: [7, 20]}  # Figure 3
  - settings: {penalty_context: [noisy, random]}  # Figure 4
  - settings: {rollout_length: [5, 20, 50]}  # Figure 5
  - settings: {penalty: [coverage, fixed]}  # not in the paper: the other reading of omega, and the control
