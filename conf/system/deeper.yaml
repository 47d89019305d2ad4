# @package _global_
# The Similarity Network, with K more layers.
model:
  layout: deeper
