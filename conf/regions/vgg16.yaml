name: timm
model: vgg16.tv_in1k
revision: null
weights: null  # your own state dict
side: 416  # the photo's longer side
normalise: true
precision: auto  # float32, bfloat16 or int8
