# Any other URL that fsspec opens
_target_: dlexp.storage.fsspec.Fsspec
root: null # a URL; a relative dataset.path starts here
options: null # the file system's own: storage.options.NAME=VALUE
endpoint: null # passed on as endpoint_url
retries: 8
timeout_s: 30 # not passed on: each file system has its own option
delay_ms: 0 # added to each read
