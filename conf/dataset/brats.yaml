# Preprocessed BraTS scans: 4 float32 channels and a uint8 label
defaults:
  - volumes
  - _self_
