"""Flat files of token ids."""
