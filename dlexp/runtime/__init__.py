"""What any process of dlexp needs: waiting, locking, temporary folders and process-wide state."""
