"""Decide which samples a rank reads in an epoch, and which batch each of them belongs to.

This is the first link of the chain. `SampleSet` applies `dataset.limit`, `Planner` deals the
sampler's order out to the ranks and returns a `Plan`, and `PlannedTasks` hands the plan's tasks to
the loader. Nothing here reads or decodes data.
"""
