env: walker2d-random-v2

mopo:
  normalize: false
  rollout_length: 1

moba:
  normalize: false
