"""Results: their schema, their statistics, and where they are shown. No torch."""
