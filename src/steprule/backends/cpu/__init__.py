"""Runs passes as explicit vector code, compiled by Numba."""
