"""Finding a log's schema: its label, and each column's role and buckets."""
