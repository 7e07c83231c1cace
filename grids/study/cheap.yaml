# Does CQL learn the same from a penalty on part of a batch? The rates are raised, to suit short runs.
scripts: [cql]
configs:
  hopper_medium: data/hopper_medium_replica.hdf5
  walker2d_medium: data/walker2d_medium_replica.hdf5
seeds: [1]
settings:
  checkpoints_path: runs/cheap
  hidden_dim: 64
  max_timesteps: 10_000
  eval_freq: 1000
  n_episodes: 5
  keep_policies: 0
  policy_lr: 3.0e-4
  soft_target_update_rate: 0.025
blocks:
  - settings: {name: whole}
  - settings: {name: part, cql_batch_size: 16}
