# The first that is there of cuda, mps, a TPU and cpu
_target_: dlexp.devices.auto.Auto
prefetch: 2 # for cuda or a TPU
