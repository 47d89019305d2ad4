# @package _global_
# CITE, with the nearest cluster centre.
defaults:
  - override /assign: kmeans
