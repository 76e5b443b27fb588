"""Packing the embedding tables of a user's own PyTorch module."""
