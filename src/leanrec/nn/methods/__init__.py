"""One embedding method per file, each with its paper and its formula."""
