"""The model file, the packed forms inside it, and what they cost in bytes."""
