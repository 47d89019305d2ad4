# @package _global_
# The paper's method with small encoders and nothing to download.
defaults:
  - override /proposals: edge_boxes
  - override /regions: pixels
  - override /text: hglmm
  - override /model: similarity

proposals:
  count: 30
  side: 128
  blur: 1.0
text:
  vectors: contexts
  caption_dimensions: 32
model:
  M: 32
optim:
  lr: 2.0e-3
  batch_size: 64
detector_baseline: false
