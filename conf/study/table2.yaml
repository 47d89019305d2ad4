# @package _global_
# Table 2: accuracy by category, with 500 proposals.
defaults:
  - override /dataset: flickr30k

run_dir: runs/table2
detector_baseline: false
paper:
  boxes: 500
hydra:
  sweeper:
    params:
      system: similarity,separate_coarse,learned
      seed: 0,1,2
