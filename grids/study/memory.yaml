# A preset for the studies: MOBA with a small memory, and the paper's length of rollouts.
moba:
  name: memory
  gru_dim: 32
  batch_size: 32
  rollout_batch_size: 500
  rollout_length: 100
