# CURE-TD3+BC with layer norm in its critics, which keeps Q from running away on narrow data. It goes after any task's config:
#   python algorithms/cure_td3_bc.py --config configs/hopper_medium.yaml --config configs/presets/steady.yaml

cure_td3_bc:
  critic_layer_norm: true
