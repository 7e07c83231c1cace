env: walker2d-random-v2

mopo:
  rollout_length: 1
