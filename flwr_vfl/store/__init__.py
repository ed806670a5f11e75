"""Each side's folder: where its files lie, how they are written, and how older ones are read."""
