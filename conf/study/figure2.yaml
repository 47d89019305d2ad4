# @package _global_
# Figure 2: accuracy against K.
defaults:
  - override /dataset: flickr30k

run_dir: runs/figure2
detector_baseline: false
hydra:
  sweeper:
    params:
      assign: learned,kmeans
      model.K: 1,2,4,8,12,16
      seed: 0,1,2
