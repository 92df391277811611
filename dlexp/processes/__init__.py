"""Start child processes, watch them, and end them with all their descendants."""
