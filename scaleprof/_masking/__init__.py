"""Masks credentials wherever a profile is finished or loaded, so that no report has to."""
