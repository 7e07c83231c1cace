# MOBA at a size for toy tasks such as a pendulum.

moba:
  n_models: 7
  model_hidden_dim: 64
  model_max_passes: 10
  rollout_freq: 250
  rollout_batch_size: 1000
  rollout_length: 10
  gru_dim: 16
  window_length: 4
