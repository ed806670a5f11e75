"""Data that is not a plain table: event logs, free text and images.

Each becomes features at its owner, without labels. A `Preprocessor` meets them in `sources`, where
a whole table becomes a plain one, and in `vectors`, where one column becomes a vector.
"""
