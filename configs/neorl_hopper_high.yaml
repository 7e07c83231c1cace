env: neorl-hopper-high-v3
