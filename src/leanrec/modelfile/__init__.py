"""A model file as checked plain data and arrays. It needs no PyTorch."""
