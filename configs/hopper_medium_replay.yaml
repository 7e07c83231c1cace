env: hopper-medium-replay-v2
