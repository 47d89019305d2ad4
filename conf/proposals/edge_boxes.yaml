defaults:
  - base_edge_boxes

count: ${paper.boxes}
