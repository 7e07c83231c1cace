env: neorl-walker2d-medium-v3
