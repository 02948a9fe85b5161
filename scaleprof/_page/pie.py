"""The shape of a utilization pie."""

import math


def slice_path(pct: float) -> str:
    """SVG path data for a slice of the unit circle, clockwise from twelve o'clock."""
    angle = math.tau * min(pct, 100.0) / 100
    if angle <= 0:
        return ""
    # Two half arcs, since SVG draws nothing for an arc that ends where it starts.
    arcs = "".join(f"A1 1 0 0 1 {_point(each)}" for each in (angle / 2, angle))
    return f"M0 0L0 -1{arcs}Z"


def _point(angle: float) -> str:
    return f"{math.sin(angle):.4f} {-math.cos(angle):.4f}"
