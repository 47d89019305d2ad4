# @package _global_
dataset:
  name: referit
  root: data/referit
  layout: auto  # metadata, refs or raw
  split_by: null  # refs: which refs(<split_by>).p; by default berkeley, umd, unc, then google
  test_splits: null  # refs: such as [testA]; by default all that start with "test"
paper:
  K: 12
  boxes: 500
  spatial: 8
  batch_size: 128
  lr: 5.0e-4
  published_lr: 5.0e-4
  l1: 5.0e-4
