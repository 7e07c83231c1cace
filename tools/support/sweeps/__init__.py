"""Expanding a grid, and running its jobs here or on Slurm."""
