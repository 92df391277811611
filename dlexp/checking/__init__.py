"""`dlexp check`: try what this machine, its devices, the storage and MLflow can do."""
