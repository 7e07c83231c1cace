# MOPO and MOBA at a size for a CPU. It goes after a task's config. Both sections describe the same
# ensemble, so that the two scripts share its fit.

mopo:
  n_models: 7
  max_timesteps: 300_000

moba:
  n_models: 7
  max_timesteps: 100_000
