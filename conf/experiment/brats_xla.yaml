# @package _global_
# Volumes from GCS to every XLA device: DataLoader against Ray Data
defaults:
  - override /dataset: brats
  - override /storage: gcs
  - override /device: xla

epochs: 10
loader:
  workers: 4
  batch_size: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      loader: torch,ray
