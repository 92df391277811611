# @package _global_
# Whole files from a mount, shuffled across ranks: time and read latency per rank
defaults:
  - override /sampler: shuffle
  - override /dataset: files

loader:
  batch_size: 128
