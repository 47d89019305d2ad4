# @package _global_
# Table 3: accuracy against M.
defaults:
  - override /dataset: flickr30k

run_dir: runs/table3
detector_baseline: false
hydra:
  sweeper:
    params:
      model.M: 64,128,256,512
      seed: 0,1,2
