# @package _global_
# CITE, with weights from the distances to all cluster centres.
defaults:
  - override /assign: kmeans
assign:
  soft: true
