# @package _global_
# Every decoder on both loaders: how much of a gain is the decoder's?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      loader: torch,pipeline
      dataset.decoder: pillow,torchvision,turbo
