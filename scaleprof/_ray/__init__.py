"""Profiles a Ray job.

Each worker starts the sampler in Ray's setup hook, and hands its spool to one collector for the
node. That is a process outside Ray's care, so it outlives workers that Ray kills. Collectors and
the driver talk through Ray's key-value store.
"""
