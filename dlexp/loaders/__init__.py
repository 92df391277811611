"""The loaders, which read and decode tasks on threads, in processes or through other libraries.

`tasks` and `batcher` hold the helpers that every loader of tasks needs.
"""
