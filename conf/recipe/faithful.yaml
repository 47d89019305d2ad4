# @package _global_
# The paper's own settings. It needs the three outside files that the paper used.
defaults:
  - override /proposals: edge_boxes
  - override /regions: vgg16
  - override /text: hglmm
  - override /model: similarity

proposals:
  # The structured forest for edges: model.yml.gz, from the test data of OpenCV's ximgproc.
  edge_model: ???
  side: 500
regions:
  # Fast R-CNN's VGG16 tuned on PASCAL VOC, converted to a state dict for timm's vgg16.
  weights: ???
  side: 800
  normalise: false
  precision: float32
text:
  # GoogleNews-vectors-negative300.bin: gensim downloads it by this name, or give its path.
  vectors: word2vec-google-news-300
  phrases_per_dimension: 1
optim:
  lr: ${paper.published_lr}
