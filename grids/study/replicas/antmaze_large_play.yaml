env: antmaze-large-play-v2
dataset: data/antmaze_large_play_replica.hdf5
normalize_reward: true

cure_td3_bc:
  discount: 0.998
