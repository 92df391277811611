"""Studies answer a question by running several jobs, each chosen by the results so far."""
