# Does CURE-CQL beat CQL, and is it the adaptivity that does? Every arm is reduced alike: a quarter of the batch, a
# fifth of the proposals, and an actor that learns ten times as fast. On seed 0, CQL passed its data's score with these.
configs: [stand_ins/hopper_medium]
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/cql
  normalize_reward: true
  batch_size: 64
  cql_n_actions: 2
  policy_lr: 3e-4
  max_timesteps: 60_000
  eval_freq: 1500
blocks:
  - scripts: [cql]
  - scripts: [cure_cql]
  - scripts: [cure_cql]  # 8.4 is cure_cql's mean alpha over 40,000 updates on seed 0
    settings: {name: constant_cql, cure_constant_alpha: 8.4}
