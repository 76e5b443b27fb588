"""From text to keys, and from keys to rows."""
