"""The schema of result.json, the statistics on it, and its copy in MLflow. No torch is imported."""
