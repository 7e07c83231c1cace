# Each method as its paper has it. It goes after a task's config:
#   python algorithms/cure_td3_bc.py --config configs/hopper_medium.yaml \
#     --config configs/presets/paper.yaml
# CURE-CQL on AntMaze needs paper_antmaze.yaml after it.

cure_td3_bc:
  leash: 0
  critic_layer_norm: false
  max_alpha: 5
  discount: 0.99
  tau: 0.005
  policy_lr: 3.0e-4
  qf_lr: 3.0e-4

cure_cql:
  leash: 0
  cql_batch_size: 0
  critic_layer_norm: false
  discount: 0.99
  soft_target_update_rate: 0.005
  qf_lr: 3.0e-4

# MOPO's and MOBA's sources tune the penalty for each task. grids/moba_*.yaml have their values.
mopo:
  leash: 0
  normalize: false
  model_lr: 1.0e-3
  model_batch_size: 256
  model_patience: 5
  model_max_passes: 100
  penalty_coef: 1
  real_ratio: 0.05
  discount: 0.99
  tau: 0.005
  qf_lr: 3.0e-4
  temperature_lr: 1.0e-4
  critic_layer_norm: false
  policy_lr: 1.0e-4
  rollout_batch_size: 50_000
  rollout_length: 5

moba:
  leash: 0
  normalize: false
  model_lr: 1.0e-3
  model_batch_size: 256
  model_patience: 5
  model_max_passes: 100
  penalty_coef: 1
  real_ratio: 0.05
  discount: 0.99
  tau: 0.005
  qf_lr: 3.0e-4
  temperature_lr: 1.0e-4
  critic_layer_norm: false
  policy_lr: 3.0e-4
  penalty: paper
  gru_dim: 128
  rollout_batch_size: 2000
  rollout_length: 100

# These scripts' defaults are the paper's already.
td3_bc:
cql:
