# @package _global_
defaults:
  - override /recipe: detector

dataset:
  name: coco
  root: data/coco
  train: null  # annotation files, relative to the root; by default found by their names
  val: null
  test: null
  merge: null  # by default a caption's phrases are merged, and a category's objects are not
  val_fraction: 0.1  # of train, if there is no val file
