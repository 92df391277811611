"""Find an experiment's data, list it, open one rank's parts, and connect them into the chain.

This is all that `dlexp.batches` needs, beside `config` and the parts themselves.
"""
