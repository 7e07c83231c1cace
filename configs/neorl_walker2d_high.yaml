env: neorl-walker2d-high-v3
