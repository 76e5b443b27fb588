"""Training a retriever: sequences and sampled negatives, under the same loop as labelled rows."""
