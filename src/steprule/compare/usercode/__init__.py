"""Loads, identifies and packs the user's code."""
