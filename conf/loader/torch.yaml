# A plain PyTorch DataLoader: the baseline
_target_: dlexp.loaders.torch.Torch
workers: auto # processes for each rank; auto shares out the usable CPUs, at most 16
batch_size: auto # 64, but 1 for volumes and 1024 for Parquet and graphs
prefetch: 2 # batches per worker (prefetch_factor)
drop_last: false
persistent_workers: auto # true, unless a trainer could change your Dataset or transform
pin_memory: false
in_order: true
start_method: auto # or fork, forkserver, spawn
