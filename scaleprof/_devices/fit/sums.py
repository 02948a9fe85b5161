"""The running sums of the regression. Their size follows the lines, up to a limit, not the time.

A value of the driver is taken as the sum, over lines, of the line's share of the window times
the line's load. Shares and values are weighted by the seconds that each value stands for.
"""

from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import TINY, Floats, Integers, local_mean, ratio
from scaleprof._devices.fit.cadence import Series
from scaleprof._devices.fit.outliers import detrended, usual_weights, weights_beside
from scaleprof._devices.fit.tracks import FIRST_LINE_COLUMN, NO_LINE, OTHER_LINES, Stays, Track
from scaleprof._devices.fit.windows import VIEW_COUNT, Lag, trend_reach

_SHIFTS = np.array([-0.15, 0.15])  # in windows
_FAINTEST_SWING_PCT = 2.0
_HARMLESS_NOISE_PCT, _LEAST_TRUST = 3.0, 0.1
_SWING_VARIANCES = 2.0 ** np.arange(-2, 10)  # those that blurred time is counted under
_SHARE_VARIANCES = 2.0 ** np.arange(-15, 0)
_USUAL_SHARE = 0.7  # of a line's blurred time has no more than its usual variance
_FAINT_SHARE = 0.15  # of that variance
_UNHEEDED_SHARE = 0.03  # of the variance at the times that the fit heeds
_SQUARE_SUMS = ("together", "swings_together", "noise", "doubt", "moves")
_PLAIN_SUMS = (
    "seconds",
    "unblurred_s",
    "load",
    "swing_load",
    "line_s",
    "drift",
    "gain_gap",
    "blurred_s",
    "heeded_s",
    "waited_s",
)


class Rows(NamedTuple):
    """The values of one stretch of the run, with one driving thread's shares by view and column."""

    seconds: Floats
    values: Floats
    shares: Floats
    swings: Floats  # the values less their slow trend
    share_swings: Floats
    shifted_swings: Floats  # the shares' swings in slightly earlier and later windows
    timing_noise: Floats  # the variance that the doubt about its time gives each value
    reach: int
    overlap: float  # the number of values that see the same moment


class Sums:
    def __init__(self) -> None:
        self.lines: Integers = np.array([NO_LINE, OTHER_LINES])
        width = len(self.lines)
        # By view, which is one guess at the window and delay. The first is the likeliest.
        self.seconds = np.zeros((VIEW_COUNT, width))
        self.load = np.zeros((VIEW_COUNT, width))  # shares times values
        self.swing_load = np.zeros((VIEW_COUNT, width))
        self.swings_together = np.zeros((VIEW_COUNT, width, width))
        self.unblurred_s = np.zeros((VIEW_COUNT, width))  # shares times themselves
        self.window_s = np.zeros(VIEW_COUNT)  # times the seconds
        # In the likeliest view.
        self.together = np.zeros((width, width))  # shares times shares
        self.noise = np.zeros((width, width))  # the part of that which is the sampler's error
        self.doubt = np.zeros((width, width))  # the covariance of swing_load
        self.drift = np.zeros(width)  # squared slow changes in what the fit leaves over
        self.gain_gap = np.zeros(width)  # how much weaker the swings are than the fit expects
        self.blurred_s = np.zeros((len(_SWING_VARIANCES), width))  # by the swings at the time
        self.heeded_s = np.zeros((len(_SHARE_VARIANCES), width))  # by the swings of its own share
        self.variation = self.misfit = self.window_count = 0.0
        self.patterned_misfit = 0.0  # the part that goes with the moment within a stay
        # From the stays alone.
        self.moves = np.zeros((width, width))
        self.line_s = np.zeros(width)
        self.waited_s = np.zeros(width)

    def make_room(self, tracks: list[Track], most_lines: int) -> None:
        """Gives columns to the longest lines so far. The rest count as one."""
        lines = np.concatenate([self.lines, *(track.lines for track in tracks)])
        seconds = np.concatenate([self.line_s, *(track.moves.seconds for track in tracks)])
        totals = np.bincount(lines[lines >= 0], seconds[lines >= 0])
        longest = np.argsort(-totals, kind="stable")[: min(most_lines, np.sum(totals > 0))]
        old_lines, self.lines = self.lines, np.r_[self.lines[:FIRST_LINE_COLUMN], np.sort(longest)]
        if not np.array_equal(old_lines, self.lines):
            moving = self._into_columns(old_lines)
            for name in _SQUARE_SUMS:
                setattr(self, name, moving.T @ getattr(self, name) @ moving)
            for name in _PLAIN_SUMS:
                setattr(self, name, getattr(self, name) @ moving)

    def rescale(self, factor: float) -> None:
        """As if all values so far had been multiplied by the factor."""
        self.load *= factor
        self.swing_load *= factor
        for name in ("doubt", "drift", "variation", "misfit", "patterned_misfit"):
            setattr(self, name, getattr(self, name) * factor**2)

    def add(
        self, updates: Series, weights: Floats, track: Track, stalls: Stays, views: list[Lag]
    ) -> Rows:
        """`weights` is the track's part in each update, where several processes hold the device."""
        windows_s, delays_s = np.array(views).T
        moving = self._into_columns(track.lines)
        ends_s = updates.time_s - np.r_[delays_s, delays_s[0] + _SHIFTS * windows_s[0]][:, None]
        lengths_s = np.r_[windows_s, windows_s[[0] * len(_SHIFTS)]][:, None] * updates.lengthening
        shares = track.shares(ends_s, lengths_s) @ moving
        period_s, values = float(updates.seconds.mean()), updates.values
        steps = np.abs(np.diff(values, prepend=values[0], append=values[-1]))
        timing_noise = ((steps[:-1] + steps[1:]) / period_s * updates.doubt_s) ** 2 / 12
        # A value on a steep slope counts less if its time is in doubt, as in a short run.
        trust = np.maximum(_LEAST_TRUST, 1 / (1 + timing_noise / _HARMLESS_NOISE_PCT**2))
        seconds, reach = updates.seconds * weights * trust, trend_reach(period_s, windows_s[0])
        calm = weights_beside(stalls, ends_s[0], windows_s[0])
        usual = usual_weights(values, shares[0], calm, reach)
        # Each is scaled so that any product of two has the value's weight.
        swings = detrended(values, usual, reach) * np.sqrt(usual)
        share_swings = detrended(shares, usual, reach, axis=1) * np.sqrt(usual)[:, None]
        shares, (share_swings, shifted) = shares[:VIEW_COUNT], np.split(share_swings, [VIEW_COUNT])
        weighted_swings = (share_swings * seconds[:, None]).swapaxes(1, 2)
        self.seconds += seconds @ shares
        self.load += (seconds * values) @ shares
        self.swing_load += weighted_swings @ swings
        self.swings_together += weighted_swings @ share_swings
        self.unblurred_s += seconds @ shares**2
        self.together += (shares[0].T * seconds) @ shares[0]
        self.window_s += windows_s * seconds.sum()
        self.variation += float(seconds @ swings**2)

        moves, overlap = track.moves, max(1.0, windows_s[0] / period_s)
        self.window_count += weights.sum() / overlap
        # Errors count only where there are values, and only with the track's weight.
        watched_s = (updates.seconds * weights @ shares[0, :, 1:]).sum()
        watched = min(1.0, watched_s / max(moves.seconds.sum(), TINY))
        self.noise += (
            moving.T @ moves.noise @ moving * (watched * np.mean(trust * usual) / windows_s[0])
        )
        self.moves += moving.T @ moves.counts @ moving * watched
        self.line_s += moves.seconds @ moving * watched
        self.waited_s += moves.waited_s @ moving * watched
        return Rows(
            seconds,
            values,
            shares[0],
            swings,
            share_swings[0],
            shifted,
            timing_noise,
            reach,
            overlap,
        )

    def add_drift(self, rows: Rows, loads: Floats) -> None:
        """After add(): how far what the loads leave over has wandered while each line ran."""
        left = local_mean(rows.values - rows.shares @ loads, rows.reach)
        seconds = rows.seconds @ rows.shares
        mean = ratio((rows.seconds * left) @ rows.shares, seconds)
        self.drift += np.maximum(0, (rows.seconds * left**2) @ rows.shares - seconds * mean**2)
        new_left = (rows.seconds * (rows.values - rows.shares @ loads)) @ rows.shares
        earlier_s = self.seconds[0] - seconds
        earlier_mean = ratio(self.load[0] - self.together @ loads - new_left, earlier_s)
        apart = np.where(earlier_s > 1e-6, ratio(new_left, seconds) - earlier_mean, 0)
        self.drift += ratio(seconds * earlier_s, self.seconds[0]) * apart**2

    def add_gain_gap(self, rows: Rows, loads: Floats) -> None:
        """The fit heeds the times of large swings most. This tells whether the others agree."""
        expected = rows.share_swings @ loads
        overall = (loads @ self.swing_load[0]) / max(loads @ self.swings_together[0] @ loads, TINY)
        gap = local_mean(expected * (overall * expected - rows.swings), rows.reach)
        size = local_mean(expected**2, rows.reach) + _FAINTEST_SWING_PCT**2
        self.gain_gap += (rows.seconds * gap / size) @ rows.shares

    def add_blurred_time(self, rows: Rows) -> None:
        variance = local_mean(rows.swings**2, rows.reach)
        places = np.minimum(np.searchsorted(_SWING_VARIANCES, variance), len(_SWING_VARIANCES) - 1)
        by_place = (places == np.arange(len(_SWING_VARIANCES))[:, None]) * rows.seconds
        blur = rows.shares * (1 - rows.shares)
        self.blurred_s += by_place @ blur
        variance = local_mean(rows.share_swings**2, rows.reach)
        places = np.minimum(np.searchsorted(_SHARE_VARIANCES, variance), len(_SHARE_VARIANCES) - 1)
        np.add.at(self.heeded_s, (places, np.arange(len(self.lines))), blur * rows.seconds[:, None])

    def unseen_blur(self) -> Floats:
        """The blur in times whose swings are far fainter than the line's usual ones.

        There the loads may be quite other ones, in a loop that is in step with the window.
        """
        is_reached = np.cumsum(self.blurred_s, axis=0) >= _USUAL_SHARE * self.blurred_s.sum(axis=0)
        usual = _SWING_VARIANCES[is_reached.argmax(axis=0)]
        is_faint = _SWING_VARIANCES[:, None] < _FAINT_SHARE * usual
        return ratio((self.blurred_s * is_faint).sum(axis=0), self.seconds[0])

    def uneven_heed(self) -> tuple[Floats, Floats]:
        """The fit heeds a time by how much the line's share swings, but all its time counts alike.

        Gives the part of each line's blurred time that has too little weight in the fit, and the
        part that has next to none, as in a phase of steps far shorter than the window.
        """
        by_time = ratio(self.heeded_s, self.heeded_s.sum(axis=0))
        heeded = by_time * _SHARE_VARIANCES[:, None]
        by_heed = ratio(heeded, heeded.sum(axis=0))
        is_unheeded = _SHARE_VARIANCES[:, None] < _UNHEEDED_SHARE * (_SHARE_VARIANCES @ by_heed)
        return np.abs(by_time - by_heed).sum(axis=0) / 2, (by_time * is_unheeded).sum(axis=0)

    def _into_columns(self, lines: Integers) -> Floats:
        """The matrix that takes figures for these lines to the columns here."""
        moving: Floats = (lines[:, None] == self.lines).astype(float)
        moving[~moving.any(axis=1), FIRST_LINE_COLUMN - 1] = 1
        return moving
