# @package _global_
# CITE, with phrases assigned at random.
defaults:
  - override /assign: random
