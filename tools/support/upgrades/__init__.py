"""Bringing along what earlier releases stored."""
