env: neorl-halfcheetah-medium-v3
