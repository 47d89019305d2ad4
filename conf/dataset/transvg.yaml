# @package _global_
defaults:
  - base_transvg@dataset
  - override /recipe: detector
