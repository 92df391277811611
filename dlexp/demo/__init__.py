"""Synthetic data and local servers, for trying dlexp without any of your own."""
