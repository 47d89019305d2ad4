# @package _global_
defaults:
  - base_shapes@dataset
  - override /recipe: demo
