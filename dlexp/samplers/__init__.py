"""The `sampler` options, which decide the order of an epoch's samples.

The graph samplers (`neighbor`, `pyg` and `quiver`) order the seed nodes, and also open an
`Expander`, which samples the neighbourhood of each batch of seeds.
"""
