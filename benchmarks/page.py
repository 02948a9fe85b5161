"""Measures the HTML page: a huge made-up profile's times, and the size of ordinary ones.

Needs Playwright, and chromium on PATH. The ordinary profiles are real runs; one is a PyTorch job
with loader workers if torch is installed. Exits 1 if a target is missed.
"""

import importlib.util
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import standin_nvml
from browser import LAPTOP, chromium

from scaleprof import _model as model
from scaleprof._page.render import render_html

TARGET_RENDER_S = 5.0
TARGET_OPEN_S = 2.0
TARGET_ORDINARY_BYTES = 1e6

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "word_count.py"
FILES, LINES_PER_FILE = 250, 200
STACKS = 100_000
RANKS = DEVICES = 8
POINTS = 600
ELAPSED_S = 600.0
REPEATS = 3

TORCH_JOB = """
import time, warnings, torch
warnings.simplefilter("ignore")  # of more workers than cores
data = torch.utils.data.TensorDataset(torch.randn(4096, 256), torch.randn(4096, 1))
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(data, batch_size=64, num_workers=4, persistent_workers=True)
end_s = time.monotonic() + 15
while time.monotonic() < end_s:
    for inputs, targets in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
"""


def huge_profile() -> model.Profile:
    """Every line is the user's, with source text and a figure for each of 8 devices."""
    chance = random.Random(0)
    profile = model.Profile(command=["python", "train.py"], elapsed_s=ELAPSED_S, lines=[])
    add_job(profile, chance)
    for index in range(FILES):
        add_file(profile, f"/job/package_{index % 20}/module_{index}.py", chance)
    for index in range(STACKS):
        frame = index if index < len(profile.frames) else chance.randrange(len(profile.frames))
        caller = chance.randrange(index // 2, index) if index > 10 else None
        profile.stacks.append(model.Stack(frame=frame, caller=caller))
        size_s = chance.paretovariate(1.2) / 500
        times = {kind: size_s * chance.random() for kind in ("python_s", "native_s", "wait_s")}
        profile.stack_costs.append(model.StackCost(thread=index % RANKS, stack=index, **times))
        profile.lines[frame].add(profile.stack_costs[-1])
    profile.lines.sort(key=lambda line: -line.ranked_s)
    for line in profile.lines[:200]:
        for figure in line.devices.values():
            figure.resolved, figure.error_pct = True, 4.0
    profile.cpu_s = sum(line.cpu_s for line in profile.lines)
    return profile


def add_job(profile: model.Profile, chance: random.Random) -> None:
    def timeline(**tops: float) -> dict[str, list[float | None]]:
        columns = {name: [chance.uniform(0, top) for _ in ends_s] for name, top in tops.items()}
        return {"time_s": ends_s, **columns}

    ends_s = [ELAPSED_S * (point + 1) / POINTS for point in range(POINTS)]
    for rank in range(RANKS):
        readings = timeline(cpu_pct=100, rss_bytes=4e9)
        profile.processes.append(model.Process(pid=100 + rank, rank=rank, timeline=readings))
        profile.threads.append(model.ThreadGroup(process=rank, name="MainThread", is_main=True))
        for end_s in ends_s:
            place = {"thread": rank, "stack": chance.randrange(STACKS)}
            profile.moments.append(model.Moment(start_s=end_s - 1, end_s=end_s, cpu_s=1, **place))
    for index in range(DEVICES):
        readings = timeline(utilization_pct=100, memory_bytes=8e10, power_w=700)
        device = model.Device(id=f"nvidia:{index}", utilization_pct=50.0, timeline=readings)
        profile.devices.append(device)


def add_file(profile: model.Profile, file: str, chance: random.Random) -> None:
    rows = [
        f"    value_{number} = transform(batch['inputs'], scale={chance.random():.3f})  # step"
        for number in range(LINES_PER_FILE)
    ]
    profile.sources[file] = "\n".join(rows)
    for number, text in enumerate(rows, 1):
        place = {"file": file, "line": number, "function": f"function_{number // 10}"}
        devices = {
            device.id: model.LineDevice(utilization_pct=round(chance.uniform(0, 100), 2))
            for device in profile.devices
        }
        profile.frames.append(model.Frame(**place))
        profile.lines.append(model.Line(source=text, devices=devices, **place))


def render_s(profile: model.Profile, path: Path) -> float:
    started_s = time.perf_counter()
    path.write_text(render_html(profile), encoding="utf-8")
    return time.perf_counter() - started_s


def open_s(browser, path: Path) -> float:
    """From the start of navigation until every part is drawn and a frame is painted."""
    page = browser.new_page(viewport=LAPTOP)
    page.goto(path.as_uri())
    painted = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
    milliseconds = page.evaluate(f"{painted}.then(() => performance.now())")
    for part in ("#lines-table th button", "#source-table tr", "#flame button", "#functions td"):
        assert page.locator(part).count(), f"{part} is missing"
    page.close()
    return milliseconds / 1000


def ordinary_pages(folder: Path) -> dict[str, int]:
    jobs = {"word_count.py": (EXAMPLE, {})}
    if importlib.util.find_spec("torch"):
        (folder / "torch_job.py").write_text(TORCH_JOB)
        gpus = [{"utilization": 60}] * DEVICES
        variables = standin_nvml.environment(standin_nvml.build(folder), folder / "log", gpus)
        jobs["PyTorch, 4 workers, 8 stand-in GPUs"] = (folder / "torch_job.py", variables)
    sizes, page = {}, folder / "ordinary.html"
    for name, (script, variables) in jobs.items():
        command = [sys.executable, "-m", "scaleprof", "--quiet", "-o", page, script]
        subprocess.run(command, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)
        sizes[name] = page.stat().st_size
    return sizes


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        path, profile = Path(name, "huge.html"), huge_profile()
        rendered_s = statistics.median(render_s(profile, path) for _ in range(REPEATS))
        with chromium() as browser:
            opened_s = statistics.median(open_s(browser, path) for _ in range(REPEATS))
        megabytes = path.stat().st_size / 1e6
        print(f"{len(profile.lines):,} lines and {STACKS:,} stacks: {megabytes:.1f} MB")
        print(f"  renders in {rendered_s:.2f} s (target {TARGET_RENDER_S:g} s)")
        print(f"  opens in {opened_s:.2f} s (target {TARGET_OPEN_S:g} s)")
        sizes = ordinary_pages(Path(name))
    for job, size in sizes.items():
        print(f"{job}: {size / 1e6:.2f} MB (target {TARGET_ORDINARY_BYTES / 1e6:g} MB)")
    is_fast = rendered_s < TARGET_RENDER_S and opened_s < TARGET_OPEN_S
    return 0 if is_fast and max(sizes.values()) < TARGET_ORDINARY_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
