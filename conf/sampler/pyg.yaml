# For graphs: PyTorch Geometric's sampler
_target_: dlexp.samplers.pyg.Pyg
fanout: [15, 10] # neighbours in each hop, from the seeds outward; -1: all
frontier: all # each hop draws for all nodes so far; new: only for the new ones
shuffle: true
api: loader # NeighborLoader's sampler, on pyg-lib; legacy: the older NeighborSampler, on torch-sparse
tail: auto # keep, drop or pad the samples that do not divide among ranks; auto: keep, but pad in dlexp.batches on several ranks
elastic: false # true: global batches are the same on any number of ranks
lanes: 8 # with elastic: the epoch's order is cut into this many parts, which are read side by side
