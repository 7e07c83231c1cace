env: halfcheetah-medium-expert-v2
dataset: data/halfcheetah_medium_expert_replica.hdf5

cure_td3_bc:
  min_alpha: 0.5

cure_cql:
  min_alpha: 0.5

rebrac:
  critic_bc_coef: 0.1
