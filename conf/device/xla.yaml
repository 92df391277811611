# PyTorch/XLA: a TPU, or else its CPU runtime
_target_: dlexp.devices.xla.Xla
prefetch: 2 # the length of MpDeviceLoader's queues; 0: send each batch when it is asked for
