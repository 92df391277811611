# As many draws as there are samples, with replacement, by weight
_target_: dlexp.samplers.weighted.Weighted
weights: balanced # all classes are equally likely; or a .npy or text file with a weight for each id
tail: auto # keep, drop or pad the samples that do not divide among ranks; auto: keep, but pad in dlexp.batches on several ranks
elastic: false # true: global batches are the same on any number of ranks
lanes: 8 # with elastic: the epoch's order is cut into this many parts, which are read side by side
