name: edge_boxes
count: ${paper.boxes}
side: 256  # the photo's longer side while boxes are sought
blur: 1.5
alpha: 0.65
beta: 0.65
min_score: 0.01
min_area: 0.004
edge_model: null  # an OpenCV structured forest; without one, colour gradients
