defaults:
  - vgg16

model: resnet50.a1_in1k
grid: 2  # the last feature map is pooled on grid x grid cells a box
