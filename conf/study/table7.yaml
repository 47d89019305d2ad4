# @package _global_
# Table 7: Visual Genome.
defaults:
  - override /dataset: visual_genome

run_dir: runs/table7
detector_baseline: false
hydra:
  sweeper:
    params:
      system: similarity_no_spatial,similarity,kmeans,learned
      seed: 0,1,2
