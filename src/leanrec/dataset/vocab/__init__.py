"""Counting a log's IDs, and numbering those that are admitted."""
