"""Synthetic data and local servers, for trying dlexp without data or a storage of your own."""
