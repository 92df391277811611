"""Loaders: all the concurrency. `tasks` and `batcher` have what any loader of tasks needs."""
