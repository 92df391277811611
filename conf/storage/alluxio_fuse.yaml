# Alluxio, through a FUSE mount
_target_: dlexp.storage.alluxio.AlluxioFuse
root: null # a relative dataset.path starts here
ufs_root: null # the under-store URL that Alluxio has as its root
mount: null # the mount point
master: null # of 2.9, for hit rates: http://HOST:19999
delay_ms: 0 # added to each read
local: false # true: copy the folder dataset.path into a server on this machine
