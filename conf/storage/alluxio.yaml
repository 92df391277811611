# Alluxio, through the API whose address is given
_target_: dlexp.storage.alluxio.Alluxio
root: null # a relative dataset.path starts here
ufs_root: null # the under-store URL that Alluxio has as its root
endpoint: null # for S3: http://HOST:39999/api/v1/s3
mount: null # the mount point, for FUSE
hosts: null # 3xx workers: [HOST, HOST:PORT]
etcd: null # instead of hosts, the etcd in which the workers register: HOST:2379
etcd_user: null
etcd_password: null
properties: null # Alluxio client properties, as in storage.properties.alluxio.cluster.name=NAME
master: null # the master of Alluxio 2.9, for cache hit rates: http://HOST:19999
page_size: null # the workers' page size; null: the one in properties, or else 1MB
load: true # load the folder into Alluxio's cache first, since the page API fails on a miss
client: auto # the S3 library for Alluxio 2.9: obstore (auto), s3fs or boto3
access_key: null # Alluxio takes this as the user name; null: your login name
secret_key: null
verify: true # verify TLS certificates: true, false, or the path of a CA bundle
retries: 8 # further attempts after a request fails
timeout_s: 30 # how long the server may send nothing during one request
delay_ms: 0 # a delay added to each read, to emulate a slower storage
local: false # true: copy the folder dataset.path into a server on this machine
