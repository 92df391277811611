"""Folders of loose files."""
