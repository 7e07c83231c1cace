env: antmaze-medium-play-v2
dataset: data/antmaze_medium_play_replica.hdf5
normalize_reward: true

cure_td3_bc:
  discount: 0.998
