# Does bf16 learn as fp32 does?
scripts: [td3_bc]
configs:
  hopper_medium: data/hopper_medium.hdf5
  halfcheetah_medium: data/halfcheetah_medium.hdf5
seeds: [1, 2, 3]
settings:
  checkpoints_path: runs/precision
  max_timesteps: 30_000
  eval_freq: 1000
  precision: [bf16, fp32]
