"""Side tables in training: reading them beside a log, and what a model keeps of them."""
