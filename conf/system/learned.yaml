# @package _global_
# CITE, with the concept weight branch.
defaults:
  - override /assign: learned
