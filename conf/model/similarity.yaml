name: similarity
K: ${paper.K}
M: 256
l1: ${paper.l1}
spatial: ${paper.spatial}  # 0, 5 or 8
spatial_gain: 1.0
square_root: false  # of the region features
dropout: 0.0
layout: conditional  # or, to compare: wider, deeper, separate
