# CURE-TD3+BC with layer norm in its critics, and its coefficient held at the upper bound, so nothing adapts.
# benchmark_results/README.md has its scores and how it was chosen. It goes after any task's config:
#   python algorithms/cure_td3_bc.py --config configs/hopper_medium.yaml --config configs/presets/steady.yaml

cure_td3_bc:
  critic_layer_norm: true
  cure_constant_alpha: 5
