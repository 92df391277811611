# Google Cloud Storage
_target_: dlexp.storage.gcs.Gcs
root: null # such as gs://bucket/datasets; a relative dataset.path starts here
endpoint: null # null: Google's
token: null # null: gcsfs's usual chain; or anon, or a service account's file
project: null # the one that is billed, with requester_pays
requester_pays: false
retries: 8
timeout_s: 30 # the longest silence within one request
delay_ms: 0 # added to each read
local: false # true: copy the folder dataset.path into an emulator on this machine
