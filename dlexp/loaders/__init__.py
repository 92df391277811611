"""Loaders: all the concurrency."""
