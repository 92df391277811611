# Any iterable of batches, from a function of yours
_target_: dlexp.loaders.custom.Custom
factory: null # _target_: my.make_loader, and its other arguments
id_key: id # where a batch has its samples' ids, if it has any; null audits nothing
workers: auto # passed to the factory, if it names them; auto shares out the usable CPUs
batch_size: auto # the same
prefetch: 2 # the same
drop_last: false # the same
