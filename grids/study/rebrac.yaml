# The manual's worked example, ReBRAC, beside TD3+BC and CURE-TD3+BC.
# `python benchmark_results/worked_example.py rebrac.py` writes that script.
configs: [replicas/hopper_medium, replicas/walker2d_medium]
seeds: [1]
settings:
  checkpoints_path: runs/rebrac
  max_timesteps: 100_000
  eval_freq: 2500
blocks:
  - scripts: [td3_bc, cure_td3_bc]
  - scripts: [rebrac]
    configs: [replicas/hopper_medium]
  - scripts: [rebrac]
    configs: [replicas/walker2d_medium]
    settings: {actor_bc_coef: 0.05, critic_bc_coef: 0.1}
