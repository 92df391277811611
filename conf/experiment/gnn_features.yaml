# @package _global_
# Sampled edges/s and gathered GB/s: host indexing against a degree-ordered cache
defaults:
  - override /dataset: reddit
  - override /loader: pipeline
  - override /device: auto

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: reddit,ogbn_products
      dataset.features: index,host,cached
