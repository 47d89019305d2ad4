# @package _global_
defaults:
  - base_hdf5@dataset
  - override /features: stored

model:
  square_root: false
paper:
  spatial: 0  # the files include the spatial values
