"""`dlexp check` tests this machine's limits, its devices, the storage and MLflow."""
