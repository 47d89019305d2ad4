# @package _global_
defaults:
  - base_table@dataset
  - override /recipe: detector
