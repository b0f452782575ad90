"""Decides which kernel steps which parameter, and checks before every step that this still holds."""
