"""Results as tables, JSON and an HTML page."""
