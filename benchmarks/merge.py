"""Measures `scaleprof merge` on 256 ranks: 32 hosts with 8 GPUs each.

The profiles are made up, in the shape of a real PyTorch rank's. Most of their stacks come from
imports, and differ from rank to rank since they are sampled. As under torchrun, every rank's
launcher watches all GPUs of its host, for long enough to fill the timelines.
Exits 1 if the time or the memory is above its target. Run it on an otherwise idle machine.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scaleprof import _model as model
from scaleprof._profile_json import to_json

TARGET_S = 10.0
TARGET_BYTES = 1e9

GPUS_PER_HOST = 8
LOADER_WORKERS = 4
STACKS_PER_RANK = 6000
USER_LINES = 100
LIBRARY_FRAMES = 2500
TIMELINE_STEPS = 600
SLICES = 100
MOMENTS_PER_SLICE = 2
ELAPSED_S = 480.0
SCRIPT = "/job/train.py"
SOURCE = "loss = criterion(model(batch.to(device)), labels)"


def possible_stacks() -> list[tuple[int, ...]]:
    """Paths of frame numbers. The first is a line of the user's, and the rest are a library's."""
    chance = random.Random(0)
    paths = [(line,) for line in range(USER_LINES)]
    for _ in range(3000):
        trunk = chance.choice(paths)[: chance.randrange(1, 40)]
        branch = chance.choices(range(USER_LINES, USER_LINES + LIBRARY_FRAMES), k=7)
        paths.append((*trunk, *branch))
    return paths


def frame(number: int) -> model.Frame:
    if number < USER_LINES:
        return model.Frame(file=SCRIPT, line=number + 1, function="train")
    file = f"/opt/venv/lib/python3.11/site-packages/torch/nn/modules/module_{number % 400}.py"
    return model.Frame(file=file, line=number, function=f"Module.call_{number}", is_user_code=False)


def gpu(host: str, index: int, is_held: bool, chance: random.Random) -> model.Device:
    steps = range(1, TIMELINE_STEPS + 1)
    timeline = {
        "time_s": [step * ELAPSED_S / TIMELINE_STEPS for step in steps],
        "utilization_pct": [round(chance.uniform(20, 100), 2) for _ in steps],
        "memory_bytes": [chance.randrange(2**35, 2**36) for _ in steps],
        "power_w": [round(chance.uniform(200, 600), 2) for _ in steps],
        "temperature_c": [round(chance.uniform(50, 70), 2) for _ in steps],
    }
    return model.Device(
        id=f"nvidia:{index}",
        host=host,
        uuid=f"GPU-{host}-{index}",
        name="NVIDIA H100 80GB HBM3",
        used_by_job=is_held,
        follows_job=is_held,
        utilization_pct=60.0,
        busy_s=0.6 * ELAPSED_S,
        idle_s=0.4 * ELAPSED_S,
        mean_power_w=400.0,
        energy_j=400 * ELAPSED_S,
        timeline=timeline,
    )


def rank_profile(rank: int, paths: list[tuple[int, ...]], stack_count: int) -> model.Profile:
    chance = random.Random(rank)
    host, own_gpu = f"node{rank // GPUS_PER_HOST:02}", rank % GPUS_PER_HOST
    profile = model.Profile(
        command=["python", "train.py"],
        exit_code=0,
        started_unix_s=1_800_000_000 + chance.random(),
        elapsed_s=ELAPSED_S,
        lines=[],
        devices=[gpu(host, index, index == own_gpu, chance) for index in range(GPUS_PER_HOST)],
        sources={SCRIPT: f"{SOURCE}\n" * 400},
    )
    pid = 1000 + 10 * own_gpu
    profile.processes = [model.Process(pid=pid, parent_pid=9, host=host, role="rank", rank=rank)]
    profile.processes += [
        model.Process(
            pid=pid + n, parent_pid=pid, host=host, role="DataLoader worker", owner_rank=rank
        )
        for n in range(1, LOADER_WORKERS + 1)
    ]
    profile.threads = [
        model.ThreadGroup(process=index, name="MainThread", is_main=True, wall_s=ELAPSED_S)
        for index in range(len(profile.processes))
    ]
    add_stacks(profile, paths, stack_count, chance)
    add_slices(profile, chance)
    for line in profile.lines:
        line.devices[f"nvidia:{own_gpu}"] = model.LineDevice(
            utilization_pct=60.0, busy_s=2.88, idle_s=1.92, energy_j=1920.0, peak_memory_bytes=2**36
        )
    profile.cpu_s = sum(line.cpu_s for line in profile.lines)
    return profile


def add_stacks(
    profile: model.Profile, paths: list[tuple[int, ...]], count: int, chance: random.Random
) -> None:
    frames: dict[int, int] = {}
    stacks: dict[tuple[int, int | None], int] = {}
    lines: dict[int, model.Line] = {}
    for path in chance.sample(paths, len(paths)):
        if len(stacks) >= count:
            break
        stack = None
        for number in path:
            stack = stacks.setdefault((frames.setdefault(number, len(frames)), stack), len(stacks))
        for thread in [0, *chance.sample(range(1, len(profile.threads)), 1)]:
            wait_s = chance.random() / 2
            cost = model.StackCost(
                thread=thread,
                stack=stack,
                python_s=chance.random() / 2,
                native_s=chance.random(),
                wait_s=wait_s,
                waits_s={"core": wait_s} if chance.random() < 0.3 else {},
                samples=chance.randrange(1, 400),
            )
            profile.stack_costs.append(cost)
            blank = model.Line(file=SCRIPT, line=path[0] + 1, function="train", source=SOURCE)
            lines.setdefault(path[0], blank).add(cost)
    profile.frames = [frame(number) for number in frames]
    profile.stacks = [model.Stack(frame=index, caller=caller) for index, caller in stacks]
    profile.lines = list(lines.values())


def add_slices(profile: model.Profile, chance: random.Random) -> None:
    slice_s = ELAPSED_S / SLICES
    ends_s = [(number + 1) * slice_s for number in range(SLICES)]
    hot_stacks = [cost.stack for cost in profile.stack_costs[:20]]
    for thread, process in enumerate(profile.processes):
        process.timeline = {
            "time_s": ends_s,
            "cpu_pct": [round(chance.uniform(0, 100), 1) for _ in ends_s],
            "rss_bytes": [chance.randrange(2**30, 2**31) for _ in ends_s],
        }
        profile.moments += [
            model.Moment(
                start_s=max(0.0, end_s - slice_s),
                end_s=end_s,
                thread=thread,
                stack=stack,
                cpu_s=chance.random(),
                wait_s=chance.random(),
            )
            for end_s in ends_s
            for stack in chance.sample(hot_stacks, MOMENTS_PER_SLICE)
        ]


def write_ranks(files: list[Path], stack_count: int) -> None:
    paths = possible_stacks()
    for rank, file in enumerate(files):
        file.write_text(to_json(profile := rank_profile(rank, paths, stack_count)))
    print(
        f"{len(files)} ranks, each with about {len(profile.stacks)} stacks, {len(profile.frames)} "
        f"frames and {len(profile.stack_costs)} costs, and {len(profile.moments)} moments: "
        f"{sum(file.stat().st_size for file in files) / 1e6:.0f} MB of JSON"
    )


def held_bytes(pid: int) -> int:
    """By a process and its forks together, with each page counted once."""
    kibibytes = 0
    with contextlib.suppress(OSError, IndexError):  # they may just have ended
        kibibytes += int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0])
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            rows = Path(f"/proc/{child}/smaps_rollup").read_text().splitlines()
            kibibytes += sum(int(row.split()[1]) for row in rows if row.startswith("Private_"))
    return kibibytes * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--stacks", type=int, default=STACKS_PER_RANK, help="in each rank")
    options = parser.parse_args()
    ranks = options.ranks
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"scaleprof.rank{rank}.json") for rank in range(ranks)]
        # In a child, since a process's peak memory passes on to those that it starts.
        writer = multiprocessing.Process(target=write_ranks, args=[files, options.stacks])
        writer.start()
        writer.join()

        result = Path(folder, "all.json")
        command = [sys.executable, "-m", "scaleprof", "merge", *files, "-o", result]
        started_s = time.monotonic()
        merging = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        peak_bytes = 0
        for turn in itertools.count():
            if (ended := os.wait4(merging.pid, os.WNOHANG))[0]:
                break
            if turn % 5 == 0:  # it takes a core from them for some milliseconds
                peak_bytes = max(peak_bytes, held_bytes(merging.pid))
            time.sleep(0.05)
        _, merging.returncode, usage = ended
        elapsed_s = time.monotonic() - started_s
        peak_bytes = max(peak_bytes, usage.ru_maxrss * 1024)
        if merging.returncode:
            return 1
        merged = json.loads(result.read_text())
    assert len(merged["devices"]) == -(-ranks // GPUS_PER_HOST) * GPUS_PER_HOST
    assert {process["rank"] for process in merged["processes"]} == {None, *range(ranks)}

    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"merge: {elapsed_s:.1f} s (target {TARGET_S:.0f} s) and {cpu_s:.1f} s of CPU time")
    print(f"peak memory, summed: {peak_bytes / 1e6:.0f} MB (target {TARGET_BYTES / 1e6:.0f} MB)")
    return int(elapsed_s > TARGET_S or peak_bytes > TARGET_BYTES)


if __name__ == "__main__":
    sys.exit(main())
