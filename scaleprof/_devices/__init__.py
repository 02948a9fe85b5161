"""Reads the accelerators and joins their readings to source lines."""
