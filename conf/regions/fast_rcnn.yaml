# Region features as in the paper.
name: timm
model: vgg16.tv_in1k
weights: ???  # Fast R-CNN's VGG16 tuned on PASCAL VOC, as a state dict for timm's vgg16
side: 800
normalise: false
precision: float32
