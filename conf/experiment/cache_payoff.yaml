# @package _global_
# Is a cache in front of a store worth it? storage=STORE,CACHE
defaults:
  - override /sampler: shuffle
  - override /dataset: files
  - override /loader: pipeline

payoff:
  max_readers: 256
  min_gain: 0.05 # stop doubling loader.readers when that gains no more than this
loader:
  readers: 4 # the number of readers that the search starts with
  workers: 0 # there is nothing to decode

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      storage: s3,alluxio
