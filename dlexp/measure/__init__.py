"""The code that runs in a rank's process during a measured trial.

It uses datasets, loaders and the other options only through their contracts.
"""
