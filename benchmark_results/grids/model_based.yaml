# Does MOBA beat MOPO, and does either reading of its penalty beat a fixed one? All arms share one fitted ensemble, and
# are reduced alike: half the width, faster learning rates and targets, and about 256 rows an update. On seed 0, MOPO
# passed its data's score with these. It did not on halfcheetah: see trials.md.
configs: [stand_ins/hopper_small]
presets: [presets/laptop]
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/model_based
  model_seed: 0
  model_max_passes: 30
  penalty_coef: 2.5
  hidden_dim: 128
  tau: 0.02
  policy_lr: 1e-3
  qf_lr: 1e-3
  temperature_lr: 1e-3
  max_timesteps: 40_000
  eval_freq: 1000
blocks:
  - scripts: [mopo]
    settings: {rollout_batch_size: 5000}
  - scripts: [moba]
    settings: {name: moba_paper, penalty: paper, gru_dim: 32, batch_size: 26, rollout_batch_size: 1000}
  - scripts: [moba]
    settings: {name: moba_coverage, penalty: coverage, gru_dim: 32, batch_size: 26, rollout_batch_size: 1000}
  - scripts: [moba]
    settings: {name: moba_fixed, penalty: fixed, gru_dim: 32, batch_size: 26, rollout_batch_size: 1000}
