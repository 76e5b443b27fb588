"""`compare`: methods and budgets side by side, as JSON and as one HTML page."""
