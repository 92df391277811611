# A new seeded order in each epoch
_target_: dlexp.samplers.shuffle.Shuffle
window: auto # the shuffle buffer, in decoded samples; auto is 65536 for row groups, 256 for shards, else 0
tail: auto # keep, drop or pad the samples that do not divide among ranks; auto: keep, but pad in dlexp.batches on several ranks
elastic: false # true: global batches are the same on any number of ranks
lanes: 8 # with elastic: the epoch's order is cut into this many parts, which are read side by side
