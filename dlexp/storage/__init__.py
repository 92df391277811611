"""Storages: where the bytes are."""
