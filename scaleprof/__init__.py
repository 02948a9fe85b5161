"""A sampling, line-level profiler for Python jobs on CPUs and accelerators.

Run it with ``python -m scaleprof script.py``. Only what ``__all__`` names is public.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
