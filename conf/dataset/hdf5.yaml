# The rows of the arrays in HDF5 files
defaults:
  - records
  - _self_

format: hdf5
