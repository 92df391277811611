"""How the supervisors of several machines find each other and stay in step."""
