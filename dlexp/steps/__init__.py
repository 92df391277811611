"""Steps: what the trainer does with a batch."""
