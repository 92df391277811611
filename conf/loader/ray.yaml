# Ray Data, on a private instance or on your cluster
_target_: dlexp.loaders.ray.Ray
workers: auto # tasks at once for each rank; auto shares out the usable CPUs, at most 16
batch_size: auto # 64, but 1 for volumes and 1024 for Parquet and graphs
prefetch: 2 # prefetch_batches
drop_last: false
address: null # of a cluster, such as auto or HOST:6379
native: false # true: Ray's own read_images or read_parquet
