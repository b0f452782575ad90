"""The answer: as data, as text, as tables and as a page."""
