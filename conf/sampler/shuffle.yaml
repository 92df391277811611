# A new seeded order in each epoch
_target_: dlexp.samplers.shuffle.Shuffle
window: auto # also shuffle this many decoded samples; auto is 65536 for row groups, 256 for shards, else 0
tail: auto # keep, drop or pad; auto is keep, and pad for dlexp.batches on several ranks
elastic: false # true: global batches are the same on any number of ranks
lanes: 8 # with elastic: how many stretches of the order are read side by side
