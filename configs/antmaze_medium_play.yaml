env: antmaze-medium-play-v2
n_episodes: 100

td3_bc:
  normalize_reward: true

cure_td3_bc:
  discount: 0.998  # the goal can be 800 steps away

cql:
  normalize_reward: true
  eval_freq: 50_000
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

cure_cql:  # its own defaults again, where CQL's section differs
  discount: 0.998
  normalize: true
  reward_scale: 1
  reward_bias: -1
  policy_lr: null
  q_n_hidden_layers: 3
  cql_alpha: 10
  cql_lagrange: false
  cql_target_action_gap: null
  cql_max_target_backup: false
  cql_clip_diff_min: -.inf

iql:
  expectile: 0.9
  beta: 10

rebrac:
  actor_bc_coef: 0.001
  critic_bc_coef: 0.0005
  batch_size: 256
  policy_lr: 3.0e-4
  qf_lr: 5.0e-5
  discount: 0.999
  normalize_reward: true
