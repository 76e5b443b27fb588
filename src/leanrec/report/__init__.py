"""`compare`: methods and budgets side by side."""
