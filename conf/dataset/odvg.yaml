# @package _global_
defaults:
  - base_odvg@dataset
  - override /recipe: detector
