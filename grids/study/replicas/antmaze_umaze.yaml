env: antmaze-umaze-v2
dataset: data/antmaze_umaze_replica.hdf5
normalize_reward: true

cure_td3_bc:
  discount: 0.998
