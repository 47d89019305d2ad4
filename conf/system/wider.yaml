# @package _global_
# The Similarity Network, with a last layer K times as wide.
model:
  layout: wider
