"""Files and frames as Arrow batches, scores as files, and spill files."""
