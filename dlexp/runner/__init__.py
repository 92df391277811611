"""Measurement. The runner knows the contracts, and no part by name."""
