"""Compares two profiles."""
