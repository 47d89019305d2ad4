# @package _global_
# Figure 6: accuracy against K on a third of Visual Genome.
defaults:
  - override /dataset: visual_genome

run_dir: runs/figure6
detector_baseline: false
dataset:
  train_fraction: 0.3333
hydra:
  sweeper:
    params:
      assign: learned,kmeans
      model.K: 1,2,4,8,12,16
      seed: 0,1,2
