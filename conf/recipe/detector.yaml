# @package _global_
# A conditional head over a frozen open-vocabulary detector.
defaults:
  - override /features: detector
  - override /model: reader

optim:
  schedule: cosine
  lr: 2.0e-3
  batch_size: 200  # whatever the paper has for the data set
trainer:
  precision: 32-true  # the head is small and mostly geometry, which bfloat16 would blur
  gradient_clip_val: 2.0
