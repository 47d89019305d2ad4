# @package _global_
# CITE, with an embedding for each coarse category.
defaults:
  - override /assign: coarse
