"""Synthetic data, for trying dlexp without any of your own."""
