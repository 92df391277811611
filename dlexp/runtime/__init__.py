"""Services that any dlexp process may need: timeouts, locks, memory and process-wide state."""
