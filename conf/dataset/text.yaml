# Documents in JSONL
defaults:
  - records
  - _self_

synthetic:
  _target_: dlexp.demo.records.SyntheticText
  count: 4 # files
  samples: 5000 # in each
  seed: 0
