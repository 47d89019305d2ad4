# @package _global_
defaults:
  - base_visual_genome@dataset

paper:
  K: 12
  boxes: 500
  spatial: 8
  batch_size: 128
  lr: 5.0e-5
  l1: 5.0e-4
