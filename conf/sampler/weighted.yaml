# As many draws as there are samples, with replacement, by weight
_target_: dlexp.samplers.weighted.Weighted
weights: balanced # each class is as likely as any other; or a .npy or text file, a number for each id
tail: auto # keep, drop or pad; auto is keep, and pad for dlexp.batches on several ranks
elastic: false # true: global batches are the same on any number of ranks
lanes: 8 # with elastic: how many stretches of the order are read side by side
