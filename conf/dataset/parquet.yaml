# Rows of a Parquet file, or of a folder of them
_target_: dlexp.datasets.parquet.Parquet
path: null # null: synthetic data, generated once and kept
limit: null
subset: first # which `limit` samples: first or random
manifest: null # a file that keeps the listing, so that only the first start lists
stale_manifest: fail # if the data has changed since: fail, relist, or keep the manifest's listing
accept: null # labels, splits or both: train although these look wrong
columns: null # such as [a,b]; null: all
max_group_mb: 8000 # a row group that decodes to more is refused
stream_group_mb: 150 # a larger one is read in pieces; null: none is
synthetic:
  _target_: dlexp.demo.tables.SyntheticTable
  count: 10 # files
  rows: 262144 # in each file
  group_rows: 65536
  columns: 32
  seed: 0
