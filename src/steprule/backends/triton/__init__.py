"""Runs passes as Triton kernels."""
