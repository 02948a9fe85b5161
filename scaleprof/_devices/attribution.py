"""Hands the stays and readings to the fit, a stretch of the run at a time."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from scaleprof._activity import LineKey
from scaleprof._devices.account import Account
from scaleprof._devices.series import ReadingSums
from scaleprof._devices.stays import RARE_LINES, StayLog
from scaleprof._model import Device, LineDevice

if TYPE_CHECKING:
    from scaleprof._devices.fit.fitter import Fitter

# A stretch is long enough to find the driver's window in, unless it would take too much memory.
_SHORTEST_STRETCH_S = 30.0
_READINGS_PER_STRETCH = 150
_MOST_STAYS = 150_000
_MARGIN_S = 2.4  # the longest window and delay that the fit looks for


def load_fit() -> None:
    """NumPy is slow to import, so this is best done while the program runs."""
    importlib.import_module("scaleprof._devices.fit.fitter")
    importlib.import_module("numpy.ma")  # or else its first median would


class Attribution:
    def __init__(self, stays: StayLog, started_s: float) -> None:
        self._stays = stays
        self._fitted_until_s = started_s
        self._fitter: Fitter | None = None
        self.fault: str | None = None  # the devices' own figures outlive one

    def advance(self, accounts: Collection[Account]) -> None:
        """Fits the next stretch, if all of it and its margin has come."""
        end_s = self._stays.closed_until_s - _MARGIN_S
        slowest_s = max((account.pace.period_s for account in accounts), default=0)
        wanted_s = max(_SHORTEST_STRETCH_S, _READINGS_PER_STRETCH * slowest_s)
        if self._stays.count > _MOST_STAYS or not self._stays.count:
            wanted_s = 4 * _MARGIN_S
        if end_s - self._fitted_until_s >= wanted_s:
            self.fit_until(end_s, accounts)
            if self._stays.is_crowded:
                self._forget_rare_lines()

    def fit_until(self, end_s: float, accounts: Collection[Account]) -> None:
        self._add_stretch(end_s, accounts)
        self._stays.forget_before(end_s - _MARGIN_S)
        for account in accounts:
            account.log.forget_before(end_s - _MARGIN_S)

    def provisional(self, accounts: Collection[Account]) -> Attribution:
        """For a checkpoint. Until the first stretch is fitted, a copy that has taken all so far.

        After that the lines' figures lag by up to a stretch, since a fit is costly.
        """
        if self._fitter:
            return self
        ahead = copy.copy(self)
        ahead._add_stretch(self._stays.closed_until_s - _MARGIN_S / 4, accounts)
        return ahead

    def complete(
        self, device: Device, totals: ReadingSums, account: Account
    ) -> dict[LineKey, LineDevice]:
        """Adds what the fit found to the device, and gives its figures for each line."""
        with self._noting_faults():
            if self._fitter:
                keys = list(self._stays.lines)
                by_number = self._fitter.complete(device, totals, account, len(keys))
                by_line = {keys[number]: figure for number, figure in by_number.items()}
                by_line.pop(RARE_LINES, None)
                return by_line
        return {}

    def _forget_rare_lines(self) -> None:
        """A job that generates code has new lines without end."""
        fitter = self._fitter
        numbers = self._stays.forget_rare_lines(fitter.lines_told_apart() if fitter else ())
        if fitter:
            fitter.renumber(numbers)

    def _add_stretch(self, end_s: float, accounts: Collection[Account]) -> None:
        start_s, self._fitted_until_s = self._fitted_until_s, max(end_s, self._fitted_until_s)
        accounts = [account for account in accounts if account.may_be_the_jobs]
        if not accounts or not self._stays.count or end_s <= start_s:
            return
        with self._noting_faults():
            from scaleprof._devices.fit.fitter import Fitter

            self._fitter = self._fitter or Fitter()
            stays = self._stays.numbers()
            self._fitter.add(stays, list(self._stays.lines), accounts, start_s, end_s)

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault = f"Lines may lack device figures: the fit failed with {error!r}."
