"""Follows a graph with the operations of an array library."""
