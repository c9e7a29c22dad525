"""Shows runs and comparisons as tables and as an HTML page."""
