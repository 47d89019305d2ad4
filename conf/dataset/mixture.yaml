# @package _global_
defaults:
  - base_mixture@dataset
  - override /recipe: detector
