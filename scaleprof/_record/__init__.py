"""Runs a program under the sampler and folds what it records into a profile."""
