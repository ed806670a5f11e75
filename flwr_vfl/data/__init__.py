"""Reading each side's own file, matching ids, preparing features and writing safe output.

`sources` reads a file or a Python object into a `Table`. `features` turns a table into a model's
inputs, and `labels` into its targets. Both parse numbers and dates with `values`.
"""
