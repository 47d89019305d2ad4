defaults:
  - base_timm

model: resnet50.a1_in1k
