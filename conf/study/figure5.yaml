# @package _global_
# Figure 5: accuracy against K on ReferIt.
defaults:
  - override /dataset: referit

run_dir: runs/figure5
detector_baseline: false
hydra:
  sweeper:
    params:
      assign: learned,kmeans
      model.K: 1,2,4,8,12,16
      seed: 0,1,2
