# Does CURE-CQL's default beat CQL? The networks are small, to suit two cores.
scripts: [cql, cure_cql]
seeds: [1, 2]
settings:
  checkpoints_path: runs/cql
  hidden_dim: 64
  max_timesteps: 100_000
  eval_freq: 5000
  n_episodes: 5
  keep_policies: 0
blocks:
  - configs: &locomotion
      hopper_medium: &hopper data/hopper_medium_replica.hdf5
      walker2d_medium: &walker data/walker2d_medium_replica.hdf5
      halfcheetah_medium: data/halfcheetah_medium_replica.hdf5
      hopper_medium_replay: data/hopper_mixed.hdf5
    settings: {cql_batch_size: 16}
  - {scripts: cql, configs: *locomotion, seeds: [1], settings: {name: whole}}
  - configs:
      door_expert: data/door_expert_replica.hdf5
      pen_expert: data/pen_expert_replica.hdf5
    settings: {cql_batch_size: 16, max_timesteps: 20_000, eval_freq: 1000}
  - configs:
      antmaze_umaze: &umaze data/antmaze_umaze_replica.hdf5
      antmaze_medium_play: data/antmaze_medium_play_replica.hdf5
    seeds: [1]
    settings: {cql_batch_size: 16, max_timesteps: 150_000, eval_freq: 15_000, n_episodes: 20}
  - scripts: cql
    configs: {antmaze_umaze: *umaze}
    seeds: [1]
    settings: {name: wide, hidden_dim: 256, cql_batch_size: 16, max_timesteps: 150_000,
               eval_freq: 15_000, n_episodes: 20}
  - scripts: cure_cql
    configs: {hopper_medium: *hopper, walker2d_medium: *walker}
    seeds: [1]
    settings: {name: constant, cure_constant_alpha: 10}
  - scripts: td3_bc
    configs: {antmaze_umaze: *umaze}
    presets: presets/bc
    seeds: [1]
    settings: {max_timesteps: 150_000, eval_freq: 15_000, n_episodes: 20}
