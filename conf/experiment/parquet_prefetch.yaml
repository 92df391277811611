# @package _global_
# Parquet with slow reads: synchronous against read-ahead, with a profile
defaults:
  - override /dataset: parquet
  - override /loader: pipeline
  - override /step: sleep

epochs: 2
profile: true
dataset:
  synthetic:
    rows: 10000
    group_rows: 100
storage:
  delay_ms: 10
step:
  ms: 10
loader:
  batch_size: 66
  workers: ${loader.prefetch} # so that prefetch=0 is fully synchronous

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      loader.prefetch: 0,2
