# SPDL: a pipeline of threads over FFmpeg
_target_: dlexp.loaders.spdl.Spdl
workers: auto # threads for each rank; auto shares out the usable CPUs, at most 16
batch_size: auto # 64
prefetch: 2 # batches in its sink
drop_last: false
