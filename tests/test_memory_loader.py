"""`--memory` redirects calls between libraries, and the dynamic loader must answer as it would."""

import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import script
from test_allocations import JEMALLOC, at_peak_mib

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's loader")

HOST = """
    import ctypes, os
    folder, MIB = os.environ["LIBRARIES"], 1 << 20
    host = ctypes.CDLL(f"{folder}/libhost.so")
    def say(name, *arguments):
        function = getattr(host, name)
        function.restype = ctypes.c_char_p
        print(function(*arguments).decode().replace(folder, ""))
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    (folder / "versions").write_text("PRIVATE { global: mremap; };")
    lazy = "-Wl,-z,lazy"
    for name, macro, *options in [
        ("plugin", "PLUGIN", lazy),
        ("dependency", "PLUGIN"),
        ("protected", "PLUGIN", "-Wl,-z,now,-z,relro"),
        ("rival", "RIVAL"),
        ("deep", "RIVALS_USER", lazy, "-lrival"),
        ("versioned_rival", "RIVAL", "-Wl,--version-script=versions"),
        ("versioned", "RIVALS_USER", lazy, "-lversioned_rival"),
        ("tensors", "TENSORS"),
        ("no_tensors", "NO_TENSORS"),
        ("slow", "SLOW"),
        ("driver", "DRIVER"),
        ("interposer", "INTERPOSER"),
        ("host", "HOST", "-ldependency", "-ldl"),
    ]:
        source = Path(__file__).with_name("loader_code.c")
        linking = ["-L.", "-Wl,--no-as-needed,--enable-new-dtags,-rpath,$ORIGIN", *options]
        compiler = ["cc", "-shared", "-fPIC", "-fno-builtin", f"-D{macro}", source]
        subprocess.run([*compiler, *linking, "-o", f"lib{name}.so"], cwd=folder, check=True)
    return {"LIBRARIES": str(folder)}


@pytest.fixture
def same_as_alone(profile_source, run_in_folder, libraries):
    def run(source, **env):
        profiled = profile_source(script(HOST, source), "--memory", "--quiet", env=libraries | env)
        alone = run_in_folder(sys.executable, "script.py", env=libraries | env)
        assert (alone.returncode, alone.stderr) == (0, "")
        assert (profiled.returncode, profiled.stdout) == (0, alone.stdout), profiled.stderr
        return profiled

    return run


@pytest.mark.parametrize("preload", ["", JEMALLOC], ids=["libc", "jemalloc"])
def test_symbols_resolve_as_they_would(same_as_alone, preload):
    if preload is None:
        pytest.skip("needs jemalloc")
    run = same_as_alone(
        """
        say("ask_default")
        say("ask_next")
        say("ask_library", b"libplugin.so", os.RTLD_LAZY | os.RTLD_LOCAL)
        say("ask_library", b"$ORIGIN/libplugin.so", os.RTLD_NOW)
        say("ask_library", b"libdeep.so", os.RTLD_LAZY | os.RTLD_DEEPBIND)
        say("ask_library", b"libversioned.so", os.RTLD_LAZY)
        say("ask_namespace")
        say("ask_library", b"libabsent.so", os.RTLD_NOW)
        say("describe_errors")
        say("describe_protection", b"libprotected.so")
        """,
        LD_PRELOAD=preload,
    )
    answers = ["host", "plugin", "plugin", "plugin", "rival", "rival", "plugin"]
    assert run.stdout.splitlines()[:7] == answers
    assert "undefined symbol: absent, then none" in run.stdout


@pytest.mark.skipif(platform.libc_ver()[1] < "2.34", reason="names a version of dlsym")
def test_a_preloaded_dlsym_still_answers(same_as_alone, libraries):
    source = """
        say("ask_library", b"libplugin.so", os.RTLD_NOW)
        host.allocate_through_driver(20 * MIB)
    """
    run = same_as_alone(source, LD_PRELOAD=f"{libraries['LIBRARIES']}/libinterposer.so")
    assert run.stdout == "interposer\n"
    assert at_peak_mib(run, "through_driver") == pytest.approx(20, abs=1.1)


def test_libraries_that_come_and_go_are_counted_from_their_first_call(same_as_alone):
    run = same_as_alone("""
        host.allocate_through_driver(20 * MIB)
        for _ in range(5): host.allocate_and_unload(4 * MIB)
    """)
    assert at_peak_mib(run, "through_driver") == pytest.approx(20, abs=1.1)
    assert at_peak_mib(run, "and_unload") == pytest.approx(20, abs=1.1)


def test_a_function_where_an_unloaded_allocator_was_is_not_taken_for_it(same_as_alone):
    run = same_as_alone("""
        import _ctypes
        first = ctypes.CDLL(f"{folder}/libtensors.so")
        first._ZN3c109alloc_cpuEm(20 * MIB)  # an allocation
        _ctypes.dlclose(first._handle)
        ctypes.CDLL(f"{folder}/libno_tensors.so")._ZN3c109unrelatedEm(30 * MIB)  # none
    """)
    assert at_peak_mib(run, "# an allocation") == pytest.approx(20, abs=1.1)
    assert at_peak_mib(run, "# none") < 1.1


def test_a_lookup_does_not_wait_for_a_thread_that_lists_the_libraries(same_as_alone):
    """That thread holds the loader's lock and needs the GIL, as in threadpoolctl."""
    run = same_as_alone("""
        import signal, threading
        signal.alarm(30)
        libc, is_inside, may_leave = ctypes.CDLL(None), threading.Event(), threading.Event()
        @ctypes.CFUNCTYPE(ctypes.c_int)
        def visit(): is_inside.set(); return may_leave.wait()
        thread = threading.Thread(target=libc.dl_iterate_phdr, args=(visit, None))
        thread.start(); is_inside.wait()
        say("ask_default")
        import pwd, _symtable
        may_leave.set(); thread.join()
    """)
    assert run.stdout == "host\n"


def test_a_fork_waits_until_the_sampler_has_unlocked_the_loader(profile_source, libraries):
    source = """
        import signal, threading
        reader, writer = os.pipe()
        os.environ["PIPE"] = str(writer)
        ask = host.ask_library
        threading.Thread(target=ask, args=(b"libslow.so", os.RTLD_NOW)).start()
        os.read(reader, 1)
        if not os.fork():
            signal.alarm(20); ask(b"libplugin.so", os.RTLD_NOW); os._exit(0)
        print(os.wait()[1])
    """
    assert profile_source(script(HOST, source), "--memory", env=libraries).stdout == "0\n"


def test_a_signal_handler_may_jump_out_of_an_allocation(same_as_alone):
    run = same_as_alone("""
        host.jump_out_of_mapping(100)
        later = bytes(50 * MIB)
    """)
    assert at_peak_mib(run, "later = ") == pytest.approx(50, abs=1.1)
    assert run.profile["processes"][0]["profiled"]


def test_more_mappings_than_the_table_holds_are_a_reported_loss(same_as_alone):
    run = same_as_alone("""
        print(host.map_pages(140_000))
        import time; time.sleep(0.5)
    """)
    assert run.stdout == "1\n"
    assert any("table of its allocations was full" in each for each in run.profile["warnings"])


def nvidia_library(pattern):
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    found = [path for folder in folders for path in Path(folder).glob(f"*/lib/{pattern}.so.*")]
    return str(found[0]) if found else pytest.skip(f"needs NVIDIA's wheel of {pattern}")


def test_nvidias_libraries_answer_as_they_would(same_as_alone):
    paths = [nvidia_library(name) for name in ("libcudart", "libcublas", "libcupti")]
    run = same_as_alone(f"""
        runtime, blas, cupti = map(ctypes.CDLL, {paths})
        number, handle = ctypes.c_int(), ctypes.c_void_p()
        for function in (runtime.cudaRuntimeGetVersion, cupti.cuptiGetVersion):
            print(function(ctypes.byref(number)), number.value > 0)
        print(runtime.cudaGetDeviceCount(ctypes.byref(number)))
        print(runtime.cudaMallocHost(ctypes.byref(handle), MIB))
        print(blas.cublasCreate_v2(ctypes.byref(handle)))
        print(cupti.cuptiActivityEnable(10), cupti.cuptiFinalize())
    """)
    assert run.stdout.startswith("0 True\n0 True\n")
