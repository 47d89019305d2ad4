# @package _global_
# Table 1b and 1c: every system on frozen features.
defaults:
  - override /dataset: flickr30k

run_dir: runs/table1
detector_baseline: false
hydra:
  sweeper:
    params:
      system: similarity_no_spatial,similarity,wider,deeper,separate_coarse,separate_kmeans,coarse,random,kmeans,soft_kmeans,learned,entropy,hard
      seed: 0,1,2
