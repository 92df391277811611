# The order of the index
_target_: dlexp.samplers.sequential.Sequential
tail: auto # keep, drop or pad; auto is keep, and pad for dlexp.batches on several ranks
