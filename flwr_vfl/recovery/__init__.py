"""Robust autoencoders, purifiers and certificates: tensors in, tensors out."""
