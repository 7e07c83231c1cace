# CURE as its paper prints it. It goes after a task's config:
#   python algorithms/cure_td3_bc.py --config configs/hopper_medium.yaml \
#     --config configs/presets/paper.yaml

cure_td3_bc:
  critic_layer_norm: false
  cure_level: 0

# These scripts' defaults are the paper's already.
td3_bc:
cql:
cure_cql:
