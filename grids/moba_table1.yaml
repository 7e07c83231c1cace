# The MOBA paper's Table 1, on NeoRL. The paper does not say how many seeds it used.
scripts: [mopo, moba]
seeds: [0, 1, 2, 3]
configs:
  - neorl_halfcheetah_low
  - neorl_halfcheetah_medium
  - neorl_hopper_low
  - neorl_hopper_medium
  - neorl_walker2d_low
  - neorl_walker2d_medium
settings:
  checkpoints_path: runs/moba_table1
