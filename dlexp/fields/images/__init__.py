"""Decoding and transforming pictures."""
