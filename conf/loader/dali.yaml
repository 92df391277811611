# NVIDIA DALI, with its own reader and operators
_target_: dlexp.loaders.dali.Dali
workers: auto # threads for each rank; auto shares out the usable CPUs, at most 16
batch_size: auto # 64
prefetch: 2 # prefetch_queue_depth
drop_last: false
backend: cpu # or mixed: decode and resize on the GPU, with device=cuda
