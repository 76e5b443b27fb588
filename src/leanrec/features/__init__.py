"""What a model knows of a row: its columns, how their cells are read, and the keys they become."""
