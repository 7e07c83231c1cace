# Do MOPO's and MOBA's defaults learn? The policy and the critics are narrow, to suit two cores. The
# runs on one task share their ensemble.
scripts: [moba]
seeds: [1]
settings:
  checkpoints_path: runs/model_based
  n_models: 7
  hidden_dim: 64
  max_timesteps: 100_000
  keep_policies: 0
blocks:
  - scripts: [mopo, moba]
    configs:
      hopper_medium: &hopper data/hopper_medium_replica.hdf5
      walker2d_medium: &walker data/walker2d_medium_replica.hdf5
      halfcheetah_medium: &cheetah data/halfcheetah_medium_replica.hdf5
      hopper_medium_expert: data/hopper_medium_expert_replica.hdf5
      hopper_medium_replay: data/hopper_mixed.hdf5
  - {configs: {neorl_halfcheetah_medium: data/neorl_halfcheetah.hdf5}}
  - {configs: {halfcheetah_medium: *cheetah}, presets: memory}
  # At these coefficients, MOBA's final policy gets the same mean penalty as with its own lambda.
  - {configs: {hopper_medium: *hopper}, settings: {name: fixed, penalty: fixed, penalty_coef: 0.57}}
  - {configs: {walker2d_medium: *walker}, settings: {name: fixed, penalty: fixed, penalty_coef: 0.8}}
  - {configs: {halfcheetah_medium: *cheetah}, settings: {name: fixed, penalty: fixed, penalty_coef: 0.93}}
