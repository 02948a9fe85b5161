"""Makes docs/page.png from a real run of a small job on the tests' stand-in for NVIDIA's driver.

The job tells the stand-in how busy its two GPUs are, so the device figures are no real GPU's.
Needs Playwright, Pillow, and chromium on PATH. Run it on an otherwise idle machine.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import standin_nvml
from browser import chromium
from PIL import Image

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "page.png"

JOB = """\
import json
import zlib

from pretend import batches, model


def train(steps):
    for step, records in enumerate(batches(steps)):
        inputs = [sorted(json.loads(record)["tokens"]) for record in records]
        model.train_step(inputs)
        if step % 4 == 3:
            zlib.compress(model.state(), level=9)


train(steps=12)
"""

LIBRARY = """\
import json, os, random, time
from standin_nvml import set_gpu

RECORD = json.dumps({"tokens": random.choices(range(50_000), k=2000)})
STATE = bytes(random.choices(range(24), k=1 << 20)) * 12

def set_both(percents, **settings):
    for index, pct in enumerate(percents):
        set_gpu(index, utilization=pct, **settings)

def batches(count):
    set_both([0, 0], held_by=os.getpid(), memory_bytes=13 << 30)
    return ([RECORD] * random.randint(900, 1300) for _ in range(count))

class Model:
    def state(self):
        return STATE

    def train_step(self, inputs):
        set_both([97, 91])
        time.sleep(random.uniform(0.8, 1.0))
        set_both([0, 0])

model = Model()
"""


def run_job(folder: Path) -> Path:
    (folder / "train.py").write_text(JOB)
    (folder / "pretend.py").write_text(LIBRARY)
    variables = standin_nvml.environment(standin_nvml.build(folder), folder / "log", [{}, {}])
    python_first = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    excluded = ["--exclude", "*/pretend.py", "--exclude", "*/standin_nvml/*"]
    command = [sys.executable, "-m", "scaleprof", "--quiet", *excluded, "--", "python", "train.py"]
    subprocess.run(command, cwd=folder, env=os.environ | variables | python_first, check=True)
    return folder / "scaleprof.html"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        html = run_job(Path(folder))
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1200, "height": 800})
            page.goto(html.as_uri())
            timeline = page.locator("#timeline").bounding_box()
            clip = {
                "x": 0,
                "y": 0,
                "width": 1200,
                "height": timeline["y"] + timeline["height"] + 16,
            }
            page.screenshot(path=PICTURE, full_page=True, clip=clip)
    Image.open(PICTURE).convert("RGB").quantize(256).save(PICTURE, optimize=True)
    print(f"wrote {PICTURE}: {PICTURE.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
