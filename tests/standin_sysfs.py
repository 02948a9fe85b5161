"""Stand-ins for /sys and /proc, laid out as the amdgpu, i915 and xe drivers lay them out.

    machine = Machine(tmp_path)
    radeon = machine.add_amd("0000:03:00.0")         # 40%, 2 of 16 GiB, 120 W, 0.9 V, 55 C
    radeon.set(gpu_busy_percent=90)                  # files of the PCI device; None removes one
    radeon.set_sensors(power1_average=200_000_000)   # files of its hwmon folder
    machine.hold_amd(radeon, pid=1234, vram_bytes=GIB)
    arc = machine.add_intel("0000:4d:00.0")          # 0.75 V, 48 C; driver="xe" for xe
    with machine.working(arc, utilization_pct=50, power_w=30):  # keeps its counters running
        run = profile_source(source, env=machine.environment)

Ids follow the PCI addresses, not the order of the calls. Files are replaced atomically.
"""

import os
import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30
XE_CYCLES_PER_S = 19_200_000


def write_files(folder, **contents):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        if content is None:
            (folder / name).unlink(missing_ok=True)
        else:
            (folder / f".{name}").write_text(f"{content}\n")
            os.replace(folder / f".{name}", folder / name)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


@dataclass
class Card:
    number: int
    address: str
    driver: str
    device: Path  # the PCI device's folder

    @property
    def hwmon(self):
        return self.device / "hwmon" / f"hwmon{self.number + 2}"

    @property
    def gpu_id(self):
        return 50_000 + self.number

    def set(self, **contents):
        write_files(self.device, **contents)

    def set_sensors(self, **contents):
        write_files(self.hwmon, **contents)

    def unplug(self):
        gone = self.device.with_name("unplugged")
        self.device.rename(gone)
        shutil.rmtree(gone)


class Machine:
    def __init__(self, folder):
        self.sysfs, self.procfs = Path(folder, "sys"), Path(folder, "proc")
        self.kfd = self.sysfs / "class/kfd/kfd"
        self.environment = {
            "SCALEPROF_SYSFS": str(self.sysfs),
            "SCALEPROF_PROCFS": str(self.procfs),
        }
        self._card_count = 0
        self._kfd_node_count = 0
        write_files(self.sysfs / "class/drm", version="drm 1.1.0 20060810")
        self.add_process(1)

    def add_pci_device(self, address, vendor, driver=None, pci_class="0x030000"):
        device = self.sysfs / "devices/pci0000:00" / address
        uevent = f"DRIVER={driver}\n" * bool(driver) + f"PCI_SLOT_NAME={address}"
        write_files(device, vendor=vendor, uevent=uevent, **{"class": pci_class})
        link(self.sysfs / "bus/pci/devices" / address, device)
        if driver:
            write_files(self.sysfs / "bus/pci/drivers" / driver)
            link(device / "driver", self.sysfs / "bus/pci/drivers" / driver)
        return device

    def add_card(self, address, vendor, driver, number=None):
        """A card of any vendor, with a connector and a render node but no readings."""
        number = self._card_count if number is None else number
        self._card_count += 1
        device = self.add_pci_device(address, vendor, driver)
        for name in (f"card{number}", f"card{number}-DP-1", f"renderD{128 + number}"):
            link(device / "drm" / name / "device", device)
            link(self.sysfs / "class/drm" / name, device / "drm" / name)
        return Card(number, address, driver, device)

    def add_amd(
        self,
        address,
        *,
        number=None,
        name="Radeon PRO W6800",
        unique_id=None,
        kfd=True,
        gfx_version=None,
    ):
        """`unique_id` is 16 hex digits. KFD's nodes come in the order of the calls."""
        card = self.add_card(address, "0x1002", "amdgpu", number)
        card.set(
            device="0x73a3",
            product_name=name,
            unique_id=unique_id,
            gpu_busy_percent=40,
            mem_info_vram_used=2 * GIB,
            mem_info_vram_total=16 * GIB,
            mem_info_gtt_used=GIB // 4,
            mem_info_gtt_total=32 * GIB,
        )
        card.set_sensors(
            name="amdgpu",
            power1_average=120_000_000,
            in0_input=900,
            temp1_input=55_000,
            temp2_input=61_000,
        )
        if kfd:
            self.add_kfd_node(card, gfx_version=gfx_version)
        return card

    def add_kfd_node(self, card, partition=0, gfx_version=None):
        nodes = self.kfd / "topology/nodes"
        write_files(self.kfd / "proc")
        write_files(nodes / "0", gpu_id=0, properties="cpu_cores_count 16\nsimd_count 0")
        domain, bus, slot, function = (
            int(part, 16) for part in card.address.replace(".", ":").split(":")
        )
        self._kfd_node_count += 1
        write_files(
            nodes / str(self._kfd_node_count),
            gpu_id=card.gpu_id + 1000 * partition,
            properties=f"cpu_cores_count 0\nsimd_count 120\ndomain {domain}\n"
            f"location_id {bus << 8 | slot << 3 | function | partition}\n"
            f"gfx_target_version {gfx_version or 0}\n"
            f"drm_render_minor {128 + card.number + 32 * partition}",
        )

    def hold_amd(self, card, *, pid, vram_bytes):
        write_files(self.kfd / "proc" / str(pid), **{f"vram_{card.gpu_id}": vram_bytes})

    def add_intel(self, address, *, driver="i915", number=None, integrated=False):
        card = self.add_card(address, "0x8086", driver, number)
        card.set(device="0x56a0")
        if not integrated:
            temperature = {"temp2_input" if driver == "xe" else "temp1_input": 48_000}
            card.set_sensors(name=driver, energy1_input=10**9, in0_input=750, **temperature)
        return card

    def add_process(self, pid):
        process = self.procfs / str(pid)
        if not process.exists():
            write_files(process / "fdinfo", **{"0": "pos:\t0\nflags:\t0100002\nmnt_id:\t25"})
            (process / "fd").mkdir()
            (process / "fd/0").symlink_to("/dev/null")
        return process

    def enter_container(self):
        write_files(self.procfs / "self/ns")
        (self.procfs / "self/ns/pid").symlink_to("pid:[4026532999]")

    def open_node(self, node, *, pid, fd):
        """Opens a node whose fdinfo tells nothing, as /dev/kfd's and an old kernel's."""
        process = self.add_process(pid)
        write_files(process / "fdinfo", **{str(fd): "pos:\t0"})
        (process / "fd" / str(fd)).symlink_to(node)

    def end_process(self, pid):
        shutil.rmtree(self.procfs / str(pid))

    def set_client(self, card, *, pid, fd=5, client_id=1, keys=None):
        """Opens or updates a DRM descriptor. `keys` are fdinfo's, without their `drm-`."""
        process = self.add_process(pid)
        keys = {"driver": card.driver, "pdev": card.address, "client-id": client_id, **(keys or {})}
        text = "\n".join(["pos:\t0", *(f"drm-{key}:\t{value}" for key, value in keys.items())])
        write_files(process / "fdinfo", **{str(fd): text})
        if not (process / "fd" / str(fd)).is_symlink():
            (process / "fd" / str(fd)).symlink_to(f"/dev/dri/renderD{128 + card.number}")

    @contextmanager
    def working(self, card, *, utilization_pct, power_w, memory_bytes=GIB, pid=None):
        """Keeps an Intel card at work for one process, by default this one."""
        started_s, done = time.monotonic(), threading.Event()

        def advance():
            elapsed_s = time.monotonic() - started_s
            busy_s = elapsed_s * utilization_pct / 100
            if card.driver == "xe":
                keys = {
                    "cycles-ccs": int(busy_s * XE_CYCLES_PER_S),
                    "total-cycles-ccs": int(elapsed_s * XE_CYCLES_PER_S),
                    "resident-vram0": memory_bytes,
                }
            else:
                keys = {
                    "engine-compute": f"{int(busy_s * 1e9)} ns",
                    "resident-local0": memory_bytes,
                }
            self.set_client(card, pid=pid or os.getpid(), fd=5 + card.number, keys=keys)
            card.set_sensors(energy1_input=10**9 + int(elapsed_s * power_w * 1e6))

        def keep_advancing():
            while not done.wait(0.01):
                advance()

        advance()
        thread = threading.Thread(target=keep_advancing)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
