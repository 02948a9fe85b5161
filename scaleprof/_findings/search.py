"""Looks for each kind of finding, and puts them in order."""

from scaleprof._findings.blocked_loop import blocked_loops
from scaleprof._findings.device_idle import idle_devices
from scaleprof._findings.loader_wait import loader_waits
from scaleprof._findings.loops import Loops
from scaleprof._findings.memory_growth import growing_processes
from scaleprof._findings.memory_leak import leaks
from scaleprof._findings.pool_wait import pool_waits
from scaleprof._findings.straggler import stragglers
from scaleprof._job import Job
from scaleprof._model import Finding, Profile


def search(profile: Profile) -> list[Finding]:
    """Device findings first, then by the seconds lost, then memory."""
    job = Job(profile)
    loops = Loops(job)
    waits = [*loader_waits(job, loops), *pool_waits(job, loops), *stragglers(job)]
    waits += blocked_loops(job)
    idle = idle_devices(job)
    causes = {(wait.file, wait.line): wait.cause for wait in waits}
    for finding in idle:
        finding.cause = causes.get((finding.file, finding.line))
    waits.sort(key=lambda finding: -(finding.lost_s or 0))
    piles = leaks(profile)
    return [*idle, *waits, *piles, *growing_processes(job, piles)]
