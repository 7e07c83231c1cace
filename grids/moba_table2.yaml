# The MOBA paper's Table 2, on D4RL. The paper does not say how many seeds it used.
scripts: [mopo, moba]
seeds: [0, 1, 2, 3]
configs:
  - halfcheetah_random
  - halfcheetah_medium
  - halfcheetah_medium_replay
  - hopper_random
  - hopper_medium
  - hopper_medium_replay
  - walker2d_random
  - walker2d_medium
  - walker2d_medium_replay
settings:
  checkpoints_path: runs/moba_table2
