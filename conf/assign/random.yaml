defaults:
  - base_random

seed: ${seed}
