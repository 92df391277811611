"""Turn a command line into validated jobs, through Hydra."""
