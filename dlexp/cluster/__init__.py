"""How the supervisors of several nodes find each other and stay in step."""
