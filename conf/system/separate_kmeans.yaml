# @package _global_
# A Similarity Network for each k-means cluster.
defaults:
  - override /assign: kmeans
model:
  layout: separate
