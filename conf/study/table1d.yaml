# @package _global_
# Table 1d, and with its report Figures 3 and 4 and Table 5: a fine-tuned backbone.
defaults:
  - override /dataset: flickr30k

run_dir: runs/table1d
detector_baseline: false
hydra:
  sweeper:
    params:
      system: fine_tuned
      proposals.count: 500,200
      seed: 0,1,2
