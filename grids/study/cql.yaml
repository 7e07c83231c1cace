# Does CURE-CQL's default learn? The networks are small and the runs short, to suit two cores.
seeds: [1, 2]
settings:
  checkpoints_path: runs/cql
  hidden_dim: 64
  max_timesteps: 20_000
  eval_freq: 1000
  n_episodes: 5
  keep_policies: 0
blocks:
  - scripts: cure_cql
    configs:
      hopper_medium: data/hopper_medium_replica.hdf5
      walker2d_medium: data/walker2d_medium_replica.hdf5
      halfcheetah_medium: data/halfcheetah_medium_replica.hdf5
      hopper_medium_replay: data/hopper_mixed.hdf5
      door_expert: data/door_expert_replica.hdf5
      pen_expert: data/pen_expert_replica.hdf5
  - scripts: cure_cql
    configs:
      antmaze_umaze: data/antmaze_umaze_replica.hdf5
    seeds: [1]
    settings: {max_timesteps: 60_000, eval_freq: 10_000, n_episodes: 20}
  - scripts: cure_cql
    configs:
      hopper_medium: data/hopper_medium_replica.hdf5
      walker2d_medium: data/walker2d_medium_replica.hdf5
    seeds: [1]
    settings: {name: constant, cure_constant_alpha: 10}
  - scripts: cql
    configs:
      hopper_medium: data/hopper_medium_replica.hdf5
      walker2d_medium: data/walker2d_medium_replica.hdf5
      halfcheetah_medium: data/halfcheetah_medium_replica.hdf5
    seeds: [1]
    settings: {cql_batch_size: 16, max_timesteps: 50_000, eval_freq: 5000}
