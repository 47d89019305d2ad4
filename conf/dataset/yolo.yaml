# @package _global_
defaults:
  - base_yolo@dataset
  - override /recipe: detector
