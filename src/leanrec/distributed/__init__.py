"""The processes that train one model together, and rows that are sharded over them."""
