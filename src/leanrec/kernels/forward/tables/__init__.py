"""The vectors of IDs, from each kind of table or from their hashes."""
