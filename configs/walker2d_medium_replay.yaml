env: walker2d-medium-replay-v2
