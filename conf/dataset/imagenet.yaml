# ImageNet's train or val folder; synthetic data has its 1,000 classes
defaults:
  - images
  - _self_

synthetic:
  classes: 1000
