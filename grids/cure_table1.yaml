# The CURE paper's Table 1.
scripts: [cql, cure_cql, td3_bc, cure_td3_bc]
presets: [presets/paper]
seeds: [0, 1, 2, 3]
configs:
  - halfcheetah_medium
  - halfcheetah_medium_replay
  - halfcheetah_medium_expert
  - hopper_medium
  - hopper_medium_replay
  - hopper_medium_expert
  - walker2d_medium
  - walker2d_medium_replay
  - walker2d_medium_expert
  - pen_human
  - pen_cloned
  - pen_expert
  - door_human
  - door_cloned
  - door_expert
  - hammer_human
  - hammer_cloned
  - hammer_expert
  - relocate_human
  - relocate_cloned
  - relocate_expert
settings:
  checkpoints_path: runs/cure_table1
blocks:
  - {}
  - presets: [presets/paper, presets/paper_antmaze]
    configs:
      - antmaze_umaze
      - antmaze_umaze_diverse
      - antmaze_medium_play
      - antmaze_medium_diverse
      - antmaze_large_play
      - antmaze_large_diverse
