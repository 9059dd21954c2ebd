"""Reading label tables: their cells, the role of each column, and where the images are."""
