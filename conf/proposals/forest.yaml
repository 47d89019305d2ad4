# Edge Boxes as in the paper.
defaults:
  - edge_boxes

side: 500
edge_model: ???  # the structured forest: model.yml.gz, from the test data of OpenCV's ximgproc
