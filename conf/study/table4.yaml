# @package _global_
# Table 4: accuracy against proposals. The largest comes first, and the rest reuse it.
defaults:
  - override /dataset: flickr30k

run_dir: runs/table4
detector_baseline: false
hydra:
  sweeper:
    params:
      proposals.count: 1000,500,200,100
      seed: 0,1,2
