# MOPO and MOBA at a size for a CPU: about an hour for the fit, and half an hour for the updates.
# It goes after a task's config:
#   python algorithms/moba.py --config configs/halfcheetah_medium.yaml --config configs/presets/laptop.yaml
# Both sections describe the same ensemble, so that the two scripts share its fit. Do not cut the fit
# or the rollouts much shorter: the policy then exploits the model's errors, or never sees itself fall.

mopo:
  n_models: 7
  max_timesteps: 300_000

moba:
  n_models: 7
  batch_size: 40
  max_timesteps: 100_000
