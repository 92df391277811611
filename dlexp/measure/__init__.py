"""What runs in a rank while it is measured. It knows the contracts, and no part by name."""
