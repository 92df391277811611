# Alluxio, through a FUSE mount
_target_: dlexp.storage.alluxio.AlluxioFuse
root: null # a relative dataset.path starts here
ufs_root: null # the under-store URL that Alluxio has as its root
mount: null # the mount point
master: null # the master of Alluxio 2.9, for cache hit rates: http://HOST:19999
delay_ms: 0 # a delay added to each read, to emulate a slower storage
local: false # true: copy the folder dataset.path into a server on this machine
