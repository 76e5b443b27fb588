"""From a log to training examples."""
