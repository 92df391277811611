# The order of the index
_target_: dlexp.samplers.sequential.Sequential
tail: auto # keep, drop or pad; auto is keep, and pad for dlexp.batches on several ranks
elastic: false # true: global batches are the same on any number of ranks
lanes: 8 # with elastic: how many stretches of the order are read side by side
