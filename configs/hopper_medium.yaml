env: hopper-medium-v2

cql:
  normalize_reward: true

mopo:
  normalize: false
  penalty_coef: 5
  # OfflineRL-Kit has 50,000 rollouts of 5 steps, which can end before the fall that they lead to.
  rollout_length: 50
  rollout_batch_size: 5000

moba:
  normalize: false
  penalty_coef: 15
