# @package _global_
# The Similarity Network.
model:
  K: 1
