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
    configs: [replicas/hopper_medium, replicas/walker2d_medium, replicas/halfcheetah_medium, stand_ins/hopper_mixed, replicas/door_expert, replicas/pen_expert]
  - scripts: cure_cql
    configs: replicas/antmaze_umaze
    seeds: [1]
    settings: {max_timesteps: 60_000, eval_freq: 10_000, n_episodes: 20}
  - scripts: cure_cql
    configs: [replicas/hopper_medium, replicas/walker2d_medium]
    seeds: [1]
    settings: {name: constant, cure_constant_alpha: 10}
  - scripts: cql
    configs: [replicas/hopper_medium, replicas/walker2d_medium, replicas/halfcheetah_medium]
    seeds: [1]
    settings: {cql_batch_size: 16, max_timesteps: 50_000, eval_freq: 5000}
