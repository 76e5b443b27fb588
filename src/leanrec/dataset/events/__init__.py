"""Logs of who took what: reading them, holding events out, and weighing the recent ones."""
