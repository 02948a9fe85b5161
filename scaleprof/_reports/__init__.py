"""Reports read a profile and compute no attribution.

Nothing is imported here, so that rich and jinja2 load only with the report that needs them.
"""
