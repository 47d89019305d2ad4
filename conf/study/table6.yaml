# @package _global_
# Table 6: ReferIt.
defaults:
  - override /dataset: referit

run_dir: runs/table6
detector_baseline: false
hydra:
  sweeper:
    params:
      system: similarity_no_spatial,similarity,kmeans,learned
      seed: 0,1,2
