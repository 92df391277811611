# Amazon S3 or a compatible server
_target_: dlexp.storage.s3.S3
root: null # such as s3://bucket/datasets; a relative dataset.path starts here
endpoint: null # null: AWS, or what the environment or the profile says
client: obstore # or s3fs, boto3
region: null # null: the bucket's own
profile: null
anonymous: false
access_key: null # null: the usual credential chain
secret_key: null
verify: true # or false, or a CA bundle
requester_pays: false
retries: 8
timeout_s: 30 # the longest silence within one request
delay_ms: 0 # added to each read
local: false # true: copy the folder dataset.path into a server on this machine
