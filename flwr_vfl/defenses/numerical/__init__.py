"""The numerical parts of RVFR: autoencoders, purifiers and certificates.

Shapes use n for rows, M for parties, and D for the sum of the embeddings' widths. A *block* is one
party's embedding of one row, so embeddings ``[n, D]`` are M blocks side by side. A mask ``[n, M]``
is true where a block is present. A *stratum* is a class, or a regression target's lower tail,
middle or upper tail. Equation and theorem numbers are the paper's.
"""
