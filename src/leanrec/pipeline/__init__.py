"""`train` and `update`: read the log, search, calibrate, and write the file."""
