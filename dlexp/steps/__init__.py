"""The `step` options, which play the trainer's part in a run by consuming each batch."""
