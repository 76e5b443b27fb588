"""From files and frames to batches of keys. Nothing here imports PyTorch."""
