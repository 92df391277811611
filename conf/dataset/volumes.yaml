# NumPy volumes with their labels: NAME_x.npy and NAME_y.npy
_target_: dlexp.datasets.volumes.Volumes
path: null # null: synthetic data, generated once and kept
limit: null
subset: first # which `limit` samples: first or random
manifest: null # a file that keeps the listing, so that only the first start lists
stale_manifest: fail # if the data has changed since: fail, relist, or keep the manifest's listing
accept: null # labels, splits or both: train although these look wrong
image_pattern: "*_x.npy" # .npy also matches .npz
label_pattern: "*_y.npy" # null: no labels
image_key: null # which array of an .npz that has several
label_key: null
crop: null # such as 128, or [96,128,128]; null: whole volumes
random_crop: false # false: the centre
channels_last: false # true: the crop is of the first axes, not the last
max_array_mb: 8000 # a larger archive member or crop is refused
synthetic:
  _target_: dlexp.demo.volumes.SyntheticVolumes
  count: 16
  side: 155 # give or take a sixth
  channels: 4
  seed: 0
