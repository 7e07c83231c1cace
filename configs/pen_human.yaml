env: pen-human-v1

cql:
  policy_lr: 1.0e-4
  cql_alpha: 1

iql:
  normalize_reward: false
  beta: 0.5
  actor_dropout: 0.1

rebrac:
  actor_bc_coef: 0.1
  critic_bc_coef: 0.5
  batch_size: 256
  policy_lr: 3.0e-4
  qf_lr: 3.0e-4
