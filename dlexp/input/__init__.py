"""Find an experiment's data, list it, plan its epochs, and open one rank's parts.

This is all that `dlexp.batches` needs, beside `config` and the parts themselves.
"""
