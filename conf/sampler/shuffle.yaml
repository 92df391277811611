# A new seeded order in each epoch
_target_: dlexp.samplers.shuffle.Shuffle
tail: auto # keep, drop or pad; auto is keep, and pad for dlexp.batches on several ranks
