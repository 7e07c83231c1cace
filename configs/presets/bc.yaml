# Plain behaviour cloning, the score that offline RL has to beat. It goes after a task's config:
#   python algorithms/td3_bc.py --config configs/hopper_medium.yaml --config configs/presets/bc.yaml

td3_bc:
  name: bc
  alpha: 0  # the actor ignores the critic
  n_critics: 1
  policy_freq: 1
