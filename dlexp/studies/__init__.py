"""Questions that take several jobs to answer, each chosen by the results so far."""
