env: halfcheetah-medium-v2
