# @package _global_
# CITE, with the region backbone trained end to end.
defaults:
  - override /assign: learned
optim:
  backbone_lr: 1.0e-5
