"""From rows of a table to raw outputs."""
