"""Carries out runs, here or on other machines, and keeps them in a folder."""
