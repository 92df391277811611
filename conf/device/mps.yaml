# The GPU of an Apple machine
_target_: dlexp.devices.mps.Mps
