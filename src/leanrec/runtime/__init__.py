"""Predicting, evaluating and recommending, over any engine. It needs no PyTorch."""
