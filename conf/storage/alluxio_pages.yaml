# Alluxio 3xx, through its workers' page API
_target_: dlexp.storage.alluxio.AlluxioPages
root: null # a relative dataset.path starts here
ufs_root: null # the under-store URL that Alluxio has as its root
endpoint: null # a lone worker: http://HOST:28080
hosts: null # 3xx workers: [HOST, HOST:PORT]
etcd: null # or where they register: HOST:2379
etcd_user: null
etcd_password: null
properties: null # storage.properties.alluxio.cluster.name=NAME
page_size: null # null: 1MB, or the property
load: true # load the folder first; pages never read through
verify: true # or false, or a CA bundle
retries: 8
timeout_s: 30 # the longest silence within one request
delay_ms: 0 # added to each read
local: false # true: copy the folder dataset.path into a server on this machine
