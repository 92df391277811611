"""The `storage` options, which list and read files on a local disk or on a remote server.

Each module holds a `Storage`, whose fields are the config keys, and the `Store` that it opens.
Remote stores derive from `remote.RemoteStore`, which retries failed requests.
"""
