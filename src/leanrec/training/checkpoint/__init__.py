"""What `--checkpoint` keeps: unfinished stages, and then what an update needs."""
