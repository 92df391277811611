# Your own torch Dataset: dataset.factory._target_=my_module.MyDataset
_target_: dlexp.datasets.custom.Custom
factory: null # its other keys are the arguments
collate_fn: null # my_module.collate; null: the dataset's own collate_fn, or torch's default
thread_safe: false # true lets loader=pipeline use threads
path: null # only for your arguments, as ${dataset.path}
limit: null
subset: first # which `limit` samples: first or random
manifest: null # this dataset has none
stale_manifest: fail # this dataset has no manifest
accept: null # this dataset raises no doubts
synthetic: null
