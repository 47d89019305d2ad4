name: similarity
K: ${paper.K}
M: 256
l1: ${paper.l1}
spatial: ${paper.spatial}  # 0, 5 or 8
dropout: 0.0
