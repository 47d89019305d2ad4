# Edge Boxes as in the paper.
name: edge_boxes
count: ${paper.boxes}
side: 500
edge_model: ???  # the structured forest: model.yml.gz, from the test data of OpenCV's ximgproc
