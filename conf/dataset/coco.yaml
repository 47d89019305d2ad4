# @package _global_
defaults:
  - base_coco@dataset
  - override /recipe: detector
