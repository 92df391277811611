"""Show results to people: the console, its tables, the HTML report and MLflow's UI."""
