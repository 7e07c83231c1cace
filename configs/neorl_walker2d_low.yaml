env: neorl-walker2d-low-v3
