# @package _global_
# The Similarity Network without spatial features.
model:
  K: 1
  spatial: 0
