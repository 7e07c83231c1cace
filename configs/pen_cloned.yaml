env: pen-cloned-v1

cql:
  policy_lr: 1.0e-4
  cql_alpha: 1
