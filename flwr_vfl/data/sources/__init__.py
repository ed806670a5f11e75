"""Reading files, DataFrames and arrays into a table."""
