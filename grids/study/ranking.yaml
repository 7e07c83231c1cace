# Policies of mixed quality for tools/rank.py. worked_example.py writes rebrac.py.
scripts: [td3_bc]
configs: [replicas/hopper_medium, replicas/walker2d_medium]
seeds: [1]
settings:
  checkpoints_path: runs/ranking
  max_timesteps: 30_000
  eval_freq: 3000
blocks:
  - settings: {alpha: [2.5, 25]}
  - scripts: [rebrac]
    configs: [replicas/hopper_medium]
    settings: {max_timesteps: 100_000, eval_freq: 2500}
  - scripts: [rebrac]
    configs: [replicas/walker2d_medium]
    settings: {max_timesteps: 100_000, eval_freq: 2500, actor_bc_coef: 0.05, critic_bc_coef: 0.1}
