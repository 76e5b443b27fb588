"""Recommending from a model that was trained on events, with the one top-k."""
