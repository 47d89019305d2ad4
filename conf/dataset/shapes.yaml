# @package _global_
defaults:
  - override /recipe: demo

dataset:
  name: shapes
  root: data/shapes  # the pictures are generated here
  train: 400
  val: 60
  test: 100
