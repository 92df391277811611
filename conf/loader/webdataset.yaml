# WebDataset in a DataLoader, for dataset=shards
_target_: dlexp.loaders.webdataset.WebDataset
workers: auto # processes for each rank; auto shares out the usable CPUs, at most 16
batch_size: auto # 64
prefetch: 2 # batches per worker
drop_last: false
