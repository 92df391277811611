"""Connect the supervisor processes of a run on several nodes, and keep them in step.

`launch` reads the launcher's variables, `rendezvous` connects the nodes, and `coordinator` is the
protocol that they then speak over `transport`.
"""
