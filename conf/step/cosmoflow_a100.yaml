# The pause of cosmoflow on an A100, as MLPerf Storage v1.0 publishes it
_target_: dlexp.steps.accelerator.Accelerator
ms: 5.51
batch_size: 1 # the samples in one step of `ms`; loader.batch_size=auto takes this value
sample_bytes: 2830000 # the mean size of a sample in that workload
floor: 0.7 # the least utilization that counts as keeping up
barrier: false # true: ranks wait for each other after each step
