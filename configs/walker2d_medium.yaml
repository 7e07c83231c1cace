env: walker2d-medium-v2
