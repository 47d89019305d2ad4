defaults:
  - base_similarity

K: ${paper.K}
l1: ${paper.l1}
spatial: ${paper.spatial}
