# @package _global_
dataset:
  name: visual_genome
  root: data/visual_genome
  split_file: null  # by default densecap_splits.json, in the root or beside it
paper:
  K: 12
  boxes: 500
  spatial: 8
  batch_size: 128
  lr: 5.0e-5
  l1: 5.0e-4
