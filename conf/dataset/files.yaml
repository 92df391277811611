# Any files, read whole and not decoded
_target_: dlexp.datasets.files.Files
path: null # null: synthetic data, generated once and kept
limit: null
subset: first # which `limit` samples: first or random
manifest: null # a file that keeps the listing, so that only the first start lists
stale_manifest: fail # if the data has changed since: fail, relist, or keep the manifest's listing
accept: null # labels, splits or both: train although these look wrong
list: null # a CSV that names the files under `path`; null: all files there
delimiter: auto # or tab, space, or one character
column: 1 # of the names: a number from 1, or a title
windows_paths: false # true: a backslash in a name is a slash
synthetic:
  _target_: dlexp.demo.files.SyntheticFiles
  count: 2000
  size_kb: 110 # the mean
  sigma: 0.5 # of the log-normal sizes; 0 makes them equal
  seed: 0
