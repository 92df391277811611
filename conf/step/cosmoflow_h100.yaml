# The pause of cosmoflow on an H100, as MLPerf Storage publishes it
_target_: dlexp.steps.accelerator.Accelerator
ms: 3.5
batch_size: 1 # samples in such a step; also what loader.batch_size=auto becomes
sample_bytes: 2830000 # in that workload's data
floor: 0.7 # the least utilization that counts as keeping up
barrier: false # true: ranks wait for each other after each step
