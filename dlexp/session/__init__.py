"""The supervising process: it runs jobs in children and records them. It imports no torch."""
