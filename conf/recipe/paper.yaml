# @package _global_
# Edge Boxes, VGG16 and HGLMM Fisher vectors under the paper's network.
defaults:
  - override /proposals: edge_boxes
  - override /regions: vgg16
  - override /text: hglmm
  - override /model: similarity

# Not in the paper: these make up for weaker features and fewer photos.
model:
  square_root: true
  spatial_gain: 2.0
  dropout: 0.3
optim:
  average: 1.5
