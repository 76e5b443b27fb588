"""Fitting a model into a file of a given size: what the parts cost, and what `auto` chooses."""
