"""Fetches every node's profile to the driver, and merges them."""

import contextlib
import os
import sys
import tempfile
import time
from collections import defaultdict

from scaleprof._masking.profiles import Masker
from scaleprof._merge import Merger
from scaleprof._model import Profile
from scaleprof._profile_json import load_profile
from scaleprof._ray import tidy
from scaleprof._ray.mailbox import FINAL, STOP, Mailbox

_LONGEST_WAIT_S = 20.0


def gather(mailbox: Mailbox, request: str, sources: tidy.DriverSources) -> Profile:
    """With no worker recorded, it has no processes, and its warnings tell why."""
    import ray

    mailbox.ask(request)
    nodes = {node["NodeID"]: node for node in ray.nodes()}
    answers = _await_answers(mailbox, request, {key for key in nodes if nodes[key]["Alive"]})
    hosts = [node["NodeManagerHostname"] for node in nodes.values() if node["Alive"]]
    actors = _actors_by_node()

    def describe(node: str) -> str:
        return f"node {node[:8]} on {nodes.get(node, {}).get('NodeManagerHostname', 'a new host')}"

    warnings = [
        f"Workers of {describe(node)} were not profiled: {reason}."
        for node, reason in mailbox.troubles().items()
    ]
    merger, is_empty = Merger(), True
    for collector, answer in sorted(answers.items()):
        node = collector.partition("-")[0]
        part = _load(mailbox.profile_json(collector))
        if answer not in (request, FINAL):
            loss = "its last part is missing" if part else "its workers are missing"
            warnings.append(f"There was no answer from {describe(node)}, so {loss}.")
        if part and part.processes:
            shares_host = hosts.count(part.processes[0].host) > 1
            tidy.name_workers(part, actors[node], f" on node {node[:8]}" if shares_host else "")
            tidy.park_idle_waits(part)
            part.restrictions = mailbox.restrictions(collector)
            sources.add_to(part)
            merger.add(describe(node), part)
            is_empty = False

    # Nodes come and go, so their runs need not overlap.
    profile = Profile(command=[], elapsed_s=None, lines=[])
    if not is_empty:
        profile = merger.finish(ran_together=False)
    profile.command = list(sys.orig_argv)
    profile.complete = request == STOP and set(answers.values()) <= {FINAL}
    profile.warnings[:0] = warnings
    return Masker().masked(profile)


def _await_answers(mailbox: Mailbox, request: str, living_nodes: set[str]) -> dict[str, str]:
    deadline_s = time.monotonic() + _LONGEST_WAIT_S
    while True:
        answers = mailbox.answers()
        silent = {name for name, answer in answers.items() if answer not in (request, FINAL)}
        awaited = living_nodes.intersection(name.partition("-")[0] for name in silent)
        if not awaited or time.monotonic() > deadline_s:
            return answers
        time.sleep(0.1)


def _actors_by_node() -> defaultdict[str, dict[int, str]]:
    """The class of each of this job's actors, by node and pid."""
    actors: defaultdict[str, dict[int, str]] = defaultdict(dict)
    with contextlib.suppress(Exception):  # not a public interface, and names are only a nicety
        from ray._private import state, worker

        for actor in state.actors(job_id=worker.global_worker.current_job_id).values():
            actors[actor["Address"]["NodeID"]][actor["Pid"]] = actor["ActorClassName"]
    return actors


def _load(text: bytes | None) -> Profile | None:
    if text is None:
        return None
    with tempfile.TemporaryDirectory(prefix="scaleprof-") as folder:
        with open(path := os.path.join(folder, "node.json"), "wb") as stream:
            stream.write(text)
        return load_profile(path)
