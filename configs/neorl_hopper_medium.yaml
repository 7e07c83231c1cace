env: neorl-hopper-medium-v3
