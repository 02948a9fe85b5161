"""The stand-in `neuron-monitor`. It is copied next to its settings and run from there."""

import itertools
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
CORES = range(SETTINGS["first_core"], SETTINGS["first_core"] + SETTINGS["cores"])
CATEGORIES = ("constants", "model_code", "model_shared_scratchpad", "runtime_memory", "tensors")
GARBAGE = b'\xff\xfe\x00 not JSON\n\n[1, 2]\n{"other": 1}\n{"neuron_runtime_data":[{"pid":1,"rep\n'


def read_events():
    path = FOLDER / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def mean_utilization(changes, start_s, end_s):
    ends_s = [change["time_s"] for change in changes[1:]] + [end_s]
    area = sum(
        change["utilization"] * max(0, min(until_s, end_s) - max(change["time_s"], start_s))
        for change, until_s in zip(changes, ends_s, strict=True)
    )
    return round(area / (end_s - start_s), 6) or 0


def memory_by_category(total):
    return {**dict.fromkeys(CATEGORIES, 0), "model_code": total // 4, "tensors": total - total // 4}


def loaded_model(number):
    usage = {"neuron_device": 4096, "usage_breakdown": {"neuron_device": memory_by_category(4096)}}
    return {
        "name": f"/home/private-user/{'cache/' * 25}model_{number}.neff",
        "uuid": f"{number:032x}",
        "model_id": 10000 + number,
        "is_running": False,
        "subgraphs": {"sg_00": {"memory_used_bytes": usage, "neuroncore_index": 0}},
    }


def runtime(events, start_s, end_s, period_s, fault):
    counters = ("neuroncore_utilization", "flops", "effective_flops")
    utilization = {str(core): dict.fromkeys(counters, 0) for core in CORES}
    memory = {str(core): memory_by_category(0) for core in CORES}
    for core in {event["core"] for event in events}:
        changes = [event for event in events if event["core"] == core]
        utilization[str(core)]["neuroncore_utilization"] = mean_utilization(changes, start_s, end_s)
        memory[str(core)] = memory_by_category(changes[-1]["memory_bytes"])
    used_bytes = {
        "host": 1 << 20,
        "neuron_device": sum(sum(categories.values()) for categories in memory.values()),
        "usage_breakdown": {"neuroncore_memory_usage": memory},
    }
    models = [loaded_model(number) for number in range(SETTINGS["models"])]
    groups = {
        "neuroncore_counters": {"neuroncores_in_use": utilization},
        "memory_used": {"neuron_runtime_used_bytes": used_bytes, "loaded_models": models},
    }
    for name, group in groups.items():
        group.update(period=period_s, error="the runtime did not answer" if fault == name else "")
    last = events[-1]
    return {"pid": last["pid"], "neuron_runtime_tag": last["tag"], "error": "", "report": groups}


def report(events, start_s, end_s, period_s, fault):
    by_pid = {}
    for event in events:
        if "core" in event and (not event["is_real"] or os.path.exists(f"/proc/{event['pid']}")):
            by_pid.setdefault(event["pid"], []).append(event)
    runtimes = [runtime(own, start_s, end_s, period_s, fault) for own in by_pid.values()]
    hardware = {
        "neuron_device_type": "trainium",
        "neuroncore_version": "v2",
        "neuron_device_count": (len(CORES) + 1) // 2,
        "neuron_device_memory_size": min(len(CORES), 2) * (16 << 30),
        "neuroncore_per_device_count": min(len(CORES), 2),
        "logical_neuroncore_config": 1,
        "error": "",
        **SETTINGS["hardware"],
    }
    if fault == "no_driver":
        runtimes = []
        hardware = {"neuron_device_count": 0, "neuroncore_per_device_count": 0}
        hardware["error"] = "the Neuron driver is not loaded"
    whole = {
        "neuron_runtime_data": runtimes,
        "system_data": {"memory_info": {"period": period_s, "error": ""}},
        "instance_info": {"instance_id": "i-private", "error": ""},
        "neuron_hardware_info": hardware,
    }
    return json.dumps(whole, separators=(",", ":")).encode()


def note_start(config):
    """Gives the number of starts before this one."""
    with open(FOLDER / "starts.jsonl", "a+") as stream:
        stream.seek(0)
        earlier = len(stream.readlines())
        start = {"pid": os.getpid(), "config": config, "config_path": os.path.realpath(sys.argv[2])}
        stream.write(json.dumps(start) + "\n")
    return earlier


def main():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if len(sys.argv) != 3 or sys.argv[1] != "-c":
        print("Usage: neuron-monitor -c FILE")
        sys.exit(1)
    config = json.loads(Path(sys.argv[2]).read_text())
    # The real tool falls back on five seconds, without a word.
    period_s = int(config["period"][:-1]) if re.fullmatch(r"\d+s", config["period"]) else 5
    planned = dict(enumerate(SETTINGS["faults"])).get(note_start(config))
    replayed = SETTINGS["replay"] and Path(SETTINGS["replay"]).read_bytes().splitlines()
    time.sleep(SETTINGS["start_s"])
    start_s = time.monotonic()
    for count in itertools.count():
        events = read_events()
        end_s = time.monotonic()
        fault = [None, *(event["fault"] for event in events if "fault" in event)][-1]
        if planned and count >= planned[0]:
            fault = planned[1]
        while fault == "hang":
            time.sleep(60)
        if fault == "die":
            print("lost the driver", file=sys.stderr)
            sys.exit(3)
        if fault in ("garbage", "noise"):
            sys.stdout.buffer.write(GARBAGE)
            print("a complaint", file=sys.stderr)
        if replayed:
            sys.stdout.buffer.write(replayed[min(count, len(replayed) - 1)] + b"\n")
        elif fault != "garbage":
            line = report(events, start_s, end_s, period_s if count else 0.0005, fault)
            sys.stdout.buffer.write(line + b"\n")
        sys.stdout.flush()
        start_s = end_s
        time.sleep(max(0, start_s + (SETTINGS["period_s"] or period_s) - time.monotonic()))


if __name__ == "__main__":
    main()
