env: hopper-medium-v2

cql:
  normalize_reward: true

mopo:
  normalize: false
  # As for MOBA. OfflineRL-Kit has a penalty of 5 and 50,000 rollouts of 5 steps, which can end
  # before the fall that they lead to.
  penalty_coef: 15
  rollout_length: 100
  rollout_batch_size: 2500

moba:
  normalize: false
  penalty_coef: 15
