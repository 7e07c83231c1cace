# Do MOPO's and MOBA's defaults learn, at the laptop preset's size?
scripts: [mopo, moba]
configs:
  hopper_medium: data/hopper_medium_replica.hdf5
  walker2d_medium: data/walker2d_medium_replica.hdf5
  halfcheetah_medium: data/halfcheetah_medium_replica.hdf5
  hopper_medium_expert: data/hopper_medium_expert_replica.hdf5
  hopper_medium_replay: data/hopper_mixed.hdf5
presets: presets/laptop
seeds: [2]
settings: {checkpoints_path: runs/laptop, keep_policies: 0}
