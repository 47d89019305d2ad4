# Later entries win: a data set picks a recipe, and a recipe picks the groups above it.
# Entries named base_*, and options with no file, hold the defaults of a class in cite/.
defaults:
  - base_train
  - common
  - features: encoders
  - proposals: edge_boxes
  - regions: vgg16
  - text: hglmm
  - model: similarity
  - assign: learned
  - recipe: paper
  - dataset: shapes
  - system: null  # a row of the paper's Table 1
  - study: null  # the sweep for one of its tables or figures
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
