"""Choosing what fits a budget: plans, the search, and proposals for it."""
