env: halfcheetah-medium-replay-v2
