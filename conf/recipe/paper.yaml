# @package _global_
# Edge Boxes, VGG16 and HGLMM Fisher vectors under the paper's network.
defaults:
  - override /proposals: edge_boxes
  - override /regions: vgg16
  - override /text: hglmm
  - override /model: similarity
