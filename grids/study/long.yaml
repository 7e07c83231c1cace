# Does CURE-TD3+BC's default last for its million updates? The networks are small, to suit two cores.
scripts: [cure_td3_bc]
configs:
  hopper_medium: data/hopper_medium_replica.hdf5
  door_expert: data/door_expert_replica.hdf5
seeds: [4]
settings:
  checkpoints_path: runs/long
  hidden_dim: 64
  eval_freq: 50_000
  keep_policies: 0
