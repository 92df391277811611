"""Datasets: what the bytes mean."""
