# @package _global_
# A Similarity Network for each coarse category.
defaults:
  - override /assign: coarse
model:
  layout: separate
