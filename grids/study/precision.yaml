# Does bf16 learn as fp32 does?
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/precision
  max_timesteps: 30_000
  eval_freq: 1000
  precision: [bf16, fp32]
blocks:
  - scripts: [td3_bc]
    configs: [hopper_medium]
    settings: {dataset: data/hopper_medium.hdf5}
  - scripts: [td3_bc]
    configs: [halfcheetah_medium]
    settings: {dataset: data/halfcheetah_medium.hdf5}
