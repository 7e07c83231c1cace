# MOPO and MOBA at a size for a CPU: about an hour for the fit, and half an hour for the updates.
# It goes after a task's config:
#   python algorithms/moba.py --config configs/halfcheetah_medium.yaml --config configs/presets/laptop.yaml
# Both sections describe the same ensemble, so that the two scripts share its fit. Do not cut the fit
# much shorter: the policy then exploits the model's errors.

mopo:
  n_models: 7
  model_max_passes: 45
  max_timesteps: 100_000

moba:
  n_models: 7
  model_max_passes: 45
  rollout_length: 10
  rollout_batch_size: 20_000
  batch_size: 40
  max_timesteps: 40_000
