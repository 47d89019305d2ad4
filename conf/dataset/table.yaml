# @package _global_
defaults:
  - override /recipe: detector

dataset:
  name: table
  root: data/table  # the table, or the folder that holds it
  file: null  # if the folder has several
  encoding: utf-8-sig
  box_format: null  # xyxy, xywh or cxcywh, if the column names do not say
  units: pixels  # or fractions of the photo's width and height
  merge: false  # one box around a phrase's boxes, instead of each being an answer
  val_fraction: 0.1  # where the table has no split column
  test_fraction: 0.1
