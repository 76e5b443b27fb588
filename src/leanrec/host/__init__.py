"""The machine and the program in which leanrec runs. No score may depend on either."""
