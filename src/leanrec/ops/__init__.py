"""Each kernel's autograd wrapper, beside the PyTorch form that other devices run."""
