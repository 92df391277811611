# A folder of images with one subfolder per class
_target_: dlexp.datasets.images.Images
path: null # null: synthetic data, generated once and kept
limit: null
subset: first # which `limit` samples: first or random
manifest: null # a file that keeps the listing, so that only the first start lists
stale_manifest: fail # if the data has changed since: fail, relist, or keep the manifest's listing
accept: null # labels, splits or both: train although these look wrong
decoder: auto # pillow, torchvision, libjpeg or turbo; auto is the loader's preference
recipe: eval # eval: resize and centre crop; train: random resized crop and flip
dtype: float32 # normalised with ImageNet's mean and std; or uint8
normalise: host # or device: images travel as uint8, a quarter of the bytes
resize: 256
crop: 224
transform: null # your own, in place of the recipe: dataset.transform._target_=my_module.make
compile: auto # run the transform in dlexp's kernels; auto is true on loader=pipeline
max_pixels: 178956970 # a header that claims more is refused
pixel_range: null # black and white in pictures of over 8 bits, such as [0,4095]
max_file_mb: 400 # a larger image is refused unread
extensions: null # such as [.jpg,.avif]; null: those of torchvision's ImageFolder
classes: null # the order of the labels: a list, a file of names, or another folder
synthetic:
  _target_: dlexp.demo.images.SyntheticImages
  count: 2000
  classes: 20
  seed: 0
