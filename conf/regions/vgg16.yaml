defaults:
  - base_timm
