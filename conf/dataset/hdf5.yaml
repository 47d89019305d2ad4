# @package _global_
defaults:
  - override /proposals: stored
  - override /regions: stored
  - override /text: stored

dataset:
  name: hdf5
  root: data/hdf5
  normalise: true  # L2-normalise the 4,096 visual values of each region
  entities: null  # the Flickr30K Entities folder, to give the phrases their categories
model:
  square_root: false
paper:
  spatial: 0  # the files include the spatial values
