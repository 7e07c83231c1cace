# The MOBA paper's Table 2, on D4RL. The paper does not say how many seeds it used.
scripts: [mopo, moba]
seeds: [0, 1, 2, 3]
configs:
  - halfcheetah_random
  - halfcheetah_medium
  - halfcheetah_medium_replay
  - hopper_random
  - hopper_medium_replay
  - walker2d_random
  - walker2d_medium
  - walker2d_medium_replay
settings:
  checkpoints_path: runs/moba_table2
blocks:
  - {}  # the configs above
  - {scripts: moba, configs: hopper_medium}
  - scripts: mopo  # with the published baseline's rollouts and penalty, which this config lacks
    configs: hopper_medium
    settings: {rollout_length: 5, rollout_batch_size: 50_000, penalty_coef: 5}
