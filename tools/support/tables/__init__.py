"""Comparing runs, and writing their scores as tables."""
