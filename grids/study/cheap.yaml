# Does CQL learn the same from a penalty on part of a batch?
scripts: [cql]
configs: {hopper_medium: data/hopper_medium_replica.hdf5}
seeds: [1, 2]
settings:
  checkpoints_path: runs/cheap
  hidden_dim: 64
  max_timesteps: 50_000
  eval_freq: 2500
  n_episodes: 5
  keep_policies: 0
blocks:
  - settings: {name: whole}
  - settings: {name: part, cql_batch_size: 16}
  - configs: &cheetah {halfcheetah_medium: data/halfcheetah_medium_replica.hdf5}
    seeds: [1]
    settings: {name: whole}
  - {configs: *cheetah, seeds: [1], settings: {name: part, cql_batch_size: 16}}
