"""One fit: the loop, its optimisers and loader, checkpoints and warm starts."""
