# Alluxio, through the API whose address is given
_target_: dlexp.storage.alluxio.Alluxio
root: null # a relative dataset.path starts here
ufs_root: null # the under-store URL that Alluxio has as its root
endpoint: null # for S3: http://HOST:39999/api/v1/s3
mount: null # for FUSE
hosts: null # 3xx workers: [HOST, HOST:PORT]
etcd: null # or where they register: HOST:2379
etcd_user: null
etcd_password: null
properties: null # storage.properties.alluxio.cluster.name=NAME
master: null # of 2.9, for hit rates: http://HOST:19999
page_size: null # null: 1MB, or the property
load: true # load the folder first; pages never read through
client: auto # obstore, s3fs or boto3 for 2.9, where auto is obstore
access_key: null # a user name; null: yours
secret_key: null
verify: true # or false, or a CA bundle
retries: 8
timeout_s: 30 # the longest silence within one request
delay_ms: 0 # added to each read
local: false # true: copy the folder dataset.path into a server on this machine
