"""Splitting text into cells, and laying examples out as batches."""
