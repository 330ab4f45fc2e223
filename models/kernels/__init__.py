"""Triton kernels. Tensors go in and come out."""
