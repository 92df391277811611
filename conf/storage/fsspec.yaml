# Any other URL that fsspec opens
_target_: dlexp.storage.fsspec.Fsspec
root: null # a URL; a relative dataset.path starts here
options: null # passed to the fsspec file system: storage.options.NAME=VALUE
endpoint: null # passed on as endpoint_url
retries: 8 # further attempts after a request fails
timeout_s: 30 # applies to http(s):// and gs://; for other protocols, set a timeout in options
delay_ms: 0 # a delay added to each read, to emulate a slower storage
