"""Samplers: the order of an epoch."""
