env: neorl-hopper-low-v3
