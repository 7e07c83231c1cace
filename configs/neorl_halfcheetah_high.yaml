env: neorl-halfcheetah-high-v3
