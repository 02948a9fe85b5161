"""A program that does what is hardest for a sampler, and the checks on its profile."""
