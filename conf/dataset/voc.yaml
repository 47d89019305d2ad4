# @package _global_
defaults:
  - base_voc@dataset
  - override /recipe: detector
