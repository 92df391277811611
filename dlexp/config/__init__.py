"""From the command line to validated experiments, through Hydra."""
