defaults:
  - base_kmeans

seed: ${seed}
