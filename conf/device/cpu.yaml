# Batches stay in host memory
_target_: dlexp.devices.cpu.Cpu
