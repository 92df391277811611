# docs/configuration.md describes every key.
defaults:
  - _self_
  - sampler: sequential # before dataset, so that a dataset can choose its sampler
  - dataset: images
  - storage: posix
  - loader: torch
  - device: cpu
  - step: none
  - experiment: null

epochs: 3 # the first is shown apart; the summary uses the later ones
repeats: 1 # each in a fresh process
ranks: auto # on each node; auto is one per device
seed: 0
duration_s: null # start no new batch after this long into an epoch
cache: keep # or cold: evict the dataset from the page cache before every epoch
on_error: fail # or skip: count bad samples and go on
stall_timeout_s: 120
profile: false # true: an HTML profile of the loop and the workers

tracking:
  enabled: true
  uri: sqlite:///mlflow.db
  experiment: dlexp

hydra:
  job:
    name: dlexp
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${dlexp.suffix:}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}-${dlexp.suffix:}
    subdir: ${hydra.job.num}
