# dlexp's own: threads that read ahead and decode into reused batches
_target_: dlexp.loaders.pipeline.Pipeline
workers: auto # decoding threads for each rank; auto shares out the usable CPUs, at most 16
batch_size: auto # 64, but 1 for volumes and 1024 for Parquet and graphs
prefetch: 2 # batches in flight; with workers=0, 0 is fully synchronous
drop_last: false
readers: 32 # reads at once
read_ahead_mb: 256 # how far small batches may run past `prefetch` to keep the threads busy
processes: 0 # share the threads out among this many processes, if the GIL is the limit
decoded_cache: none # or memory: keep the deterministic part of the work for later epochs
decoded_cache_mb: 4000 # for each rank
