# A preset for the studies.
moba:
  gru_dim: 32
  batch_size: 32
  rollout_batch_size: 500
