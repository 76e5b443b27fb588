"""`leanrec serve`: a model behind HTTP."""
