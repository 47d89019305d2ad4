# @package _global_
# The paper's own settings. It needs the three outside files that the paper used:
# proposals.edge_model (a structured forest), regions.weights (PASCAL Fast R-CNN) and text.vectors.
defaults:
  - override /proposals: forest
  - override /regions: fast_rcnn
  - override /text: hglmm
  - override /model: similarity

text:
  # GoogleNews-vectors-negative300.bin: gensim downloads it by this name, or give its path.
  vectors: word2vec-google-news-300
  phrases_per_dimension: 1
optim:
  lr: ${paper.published_lr}
