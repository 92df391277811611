"""The supervisor process, which runs a command's jobs in child processes and records them.

`leader` runs on node 0, and `follower` on any other node. Both use `node` to run a trial, which is
one repeat of one job. Nothing here imports torch.
"""
