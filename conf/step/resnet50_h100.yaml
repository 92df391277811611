# The pause of resnet50 on an H100, as MLPerf Storage v1.0 publishes it
_target_: dlexp.steps.accelerator.Accelerator
ms: 224
batch_size: 400 # the samples in one step of `ms`; loader.batch_size=auto takes this value
sample_bytes: 114700 # the mean size of a sample in that workload
floor: 0.9 # the least utilization that counts as keeping up
barrier: false # true: ranks wait for each other after each step
