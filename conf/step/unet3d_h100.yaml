# The pause of unet3d on an H100, as MLPerf Storage publishes it
_target_: dlexp.steps.accelerator.Accelerator
ms: 323
batch_size: 7 # samples in such a step; also what loader.batch_size=auto becomes
sample_bytes: 146600000 # in that workload's data
floor: 0.9 # the least utilization that counts as keeping up
barrier: false # true: ranks wait for each other after each step
