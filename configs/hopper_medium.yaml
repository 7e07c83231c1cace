env: hopper-medium-v2
