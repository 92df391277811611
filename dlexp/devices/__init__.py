"""Devices: where batches go."""
