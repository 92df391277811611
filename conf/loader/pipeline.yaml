# dlexp's own: threads that read ahead and decode into reused batches
_target_: dlexp.loaders.pipeline.Pipeline
workers: auto # decoding threads for each rank; auto shares out the usable CPUs, at most 16
batch_size: auto # 64, but 1 for volumes and 1024 for Parquet and graphs
prefetch: 2 # batches in flight; with workers=0, 0 is fully synchronous
drop_last: false
readers: auto # reads at once; auto starts at 32, and doubles while that hides a store's latency
max_readers: null # how far they may rise; null: 512 with readers=auto, and else not at all
read_ahead_mb: 256 # how far small batches may run past `prefetch` to keep the threads busy
processes: auto # share the threads out among this many processes; auto: if they could slow a step
decoded_cache: none # or memory: keep the deterministic part of the work for later epochs
decoded_cache_mb: 4000 # for each rank
