env: neorl-halfcheetah-low-v3
