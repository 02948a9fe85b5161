"""Joins the profiles of several ranks or hosts into one. It needs no sampler."""

from scaleprof._merge.merger import Merger

__all__ = ["Merger"]
