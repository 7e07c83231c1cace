# CURE as its paper prints it. It goes after a task's config:
#   python algorithms/cure_td3_bc.py --config configs/hopper_medium.yaml \
#     --config configs/presets/paper.yaml

cure_td3_bc:
  leash: 0
  critic_layer_norm: false
  max_alpha: 5
  discount: 0.99
  tau: 0.005
  policy_lr: 3.0e-4
  qf_lr: 3.0e-4

# These scripts' defaults are the paper's already.
td3_bc:
cql:
cure_cql:
