# On AntMaze, the paper's CURE-CQL also has CQL's settings for that task. This goes after paper.yaml.

cure_cql:
  normalize: false
  reward_scale: 10
  reward_bias: -5
  policy_lr: 1.0e-4
  q_n_hidden_layers: 5
  cql_alpha: 5
  cql_lagrange: true
  cql_target_action_gap: 0.8
  cql_max_target_backup: true
  cql_clip_diff_min: -200

# These need nothing more.
td3_bc:
cure_td3_bc:
cql:
