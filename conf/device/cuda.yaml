# One NVIDIA GPU for each rank, fed from pinned memory
_target_: dlexp.devices.cuda.Cuda
prefetch: 2 # batches copied while the step runs; 0: copy each when it is asked for
