# A local disk or any mounted file system
_target_: dlexp.storage.posix.Posix
root: null # a relative dataset.path starts here
delay_ms: 0 # a delay added to each read, to emulate a slower storage
