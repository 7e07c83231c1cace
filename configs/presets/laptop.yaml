# MOPO and MOBA at a size for a CPU. It goes after a task's config:
#   python algorithms/moba.py --config configs/halfcheetah_medium.yaml --config configs/presets/laptop.yaml
# Both sections describe the same ensemble, so that the two scripts share its fit.

mopo:
  n_models: 5
  model_max_passes: 10
  rollout_batch_size: 10_000
  max_timesteps: 200_000

moba:
  n_models: 5
  model_max_passes: 10
  rollout_length: 20
  batch_size: 40
  max_timesteps: 100_000
