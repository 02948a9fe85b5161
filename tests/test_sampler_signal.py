"""The sampler's signal harms neither compiled handlers, nor small stacks, nor other signals."""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import SPIN, cpu, script
from test_unchanged import assert_same

HERE = Path(__file__).parent

PRELUDE = script(
    SPIN,
    """
    import ctypes, mmap, os, shutil, signal, sys, threading
    libc = ctypes.CDLL(None)
    CHAINS, CHAINS_THE_NUMBER_ALONE, UNLESS_INSTALLED, UNSEEN = 1, 2, 4, 8
    SA_ONSTACK, SA_RESTART, SA_RESETHAND = 1 << 27, 1 << 28, -1 << 31

    def load(variable="SIGNAL_CODE", copy=None):
        path = os.environ[variable]
        return ctypes.CDLL(shutil.copy(path, f"./{copy}.so") if copy else path)

    def count(library, name="raised"):
        return ctypes.c_int.in_dll(library, name).value

    def urge(*libraries):
        for _ in range(3): signal.raise_signal(signal.SIGURG)
        print([count(library) for library in libraries])

    def in_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    def use_signal_stack(size):
        libc.mmap.restype = ctypes.c_void_p
        start = libc.mmap(None, mmap.PAGESIZE + size, 3, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, None)
        libc.mprotect(ctypes.c_void_p(start), mmap.PAGESIZE, 0)
        print(libc.sigaltstack((ctypes.c_size_t * 3)(start + mmap.PAGESIZE, 0, size), None))

    FRAME = libc.getauxval(51) or 3500  # AT_MINSIGSTKSZ
    """,
)


@pytest.fixture(scope="session")
def signal_code(tmp_path_factory):
    library = tmp_path_factory.mktemp("signal_code") / "signal_code.so"
    options = ["-shared", "-fPIC", "-pthread", "-Wl,-z,now"]
    subprocess.run(["cc", *options, "-o", library, HERE / "signal_code.c", "-ldl"], check=True)
    return {"SIGNAL_CODE": str(library)}


@pytest.fixture(scope="session")
def go_code(tmp_path_factory, signal_code):
    if not shutil.which("go"):
        pytest.skip("needs Go")
    folder = tmp_path_factory.mktemp("go_code")
    for name in ("go_code.go", "go_module.c"):
        shutil.copy(HERE / name, folder)
    (folder / "go.mod").write_text("module go_code\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CGO_ENABLED", "1")
        patch.setenv("CPATH", sysconfig.get_path("include"))
        patch.setenv("CGO_LDFLAGS", "-Wl,--unresolved-symbols=ignore-all")
        build = ["go", "build", "-buildmode=c-shared", "-o", "go_code.so"]
        subprocess.run(build, cwd=folder, check=True)
    return {**signal_code, "GO_CODE": str(folder / "go_code.so")}


@pytest.fixture
def run_both_ways(run_in_folder, scaleprof, write_script):
    def run(source, env):
        write_script(script(PRELUDE, "print('started', flush=True)", source))
        profiled = assert_same(run_in_folder, scaleprof, env=env)
        assert profiled.returncode == 0, profiled.stderr
        return profiled

    return run


def assert_is_sampled(run, marker="# spinning"):
    """How exactly is left to the timing tests."""
    assert cpu(run.line(marker)) > 0
    assert not [warning for warning in run.profile["warnings"] if "SIGURG" in warning]


HANDLERS = {
    "gets its own signals and no others": """
        library = load()
        library.install(0, SA_RESTART)
        spin(0.2)
        urge(library)
        print(count(library, "strays"), count(library, "mask_was_right"))
    """,
    "is installed on load, above another": """
        first = load()
        first.install(CHAINS, SA_RESTART)
        os.environ["HANDLER_ON_LOAD"] = "1"
        second = load(copy="second")
        spin(0.2)
        urge(first, second)
        second.restore()
        urge(first, second)
    """,
    "is installed unseen, chains, is put back and unloaded": """
        import _ctypes
        first, second = load(), load(copy="second")
        for library in (first, second):
            library.install(CHAINS | UNSEEN, SA_RESTART)
            spin(0.1)
        urge(first, second)
        print(count(second, "mask_was_right"))
        second.restore()
        _ctypes.dlclose(second._handle)
        urge(first)
        first.restore()
        urge(first)
    """,
    "chains with the number alone": """
        library = load()
        library.install(CHAINS_THE_NUMBER_ALONE | UNSEEN, 0)
        spin(0.2)
        urge(library)
    """,
    "installs itself again unless it finds itself": """
        library = load()
        for _ in range(3):
            library.install(CHAINS | UNLESS_INSTALLED | UNSEEN, 0)
            urge(library)
            spin(0.07)
            urge(library)
    """,
    "is for one signal only": """
        library = load()
        library.install(0, SA_RESETHAND)
        spin(0.2)
        urge(library)
    """,
    "interrupts a system call": """
        library, (reader, _), main = load(), os.pipe(), threading.get_ident()
        library.install(0, 0)
        spin(0.2)
        def interrupt():
            while not done.wait(0.02): signal.pthread_kill(main, signal.SIGURG)
        done = threading.Event()
        threading.Thread(target=interrupt).start()
        print(libc.read(reader, ctypes.create_string_buffer(1), 1))
        done.set()
    """,
    "is hidden from Python, and comes back after faulthandler": """
        import faulthandler
        library = load()
        library.install(0, SA_RESTART)
        print(signal.getsignal(signal.SIGURG))
        faulthandler.register(signal.SIGURG, open(os.devnull, "w"), chain=True)
        urge(library)
        faulthandler.unregister(signal.SIGURG)
        spin(0.2)
        urge(library)
    """,
    "is inherited by a forked child": """
        library = load()
        library.install(0, SA_RESTART)
        if os.fork() == 0:
            spin(0.2)
            urge(library)
        else:
            print(os.wait()[1])
    """,
}


@pytest.mark.parametrize("name", HANDLERS)
def test_a_compiled_handler_for_the_signal(run_both_ways, signal_code, name):
    assert_is_sampled(run_both_ways(HANDLERS[name], signal_code))


def test_a_thread_that_keeps_getting_the_signal_gets_none_of_ours(profile_source, signal_code):
    """One of ours that is pending would make the kernel drop the program's."""
    source = """
        from scaleprof._record.extension import load_extension
        handler_totals = load_extension().handler_totals
        load().install(0, SA_RESTART)
        for _ in range(100): signal.raise_signal(signal.SIGURG)
        before = None
        while before != (before := handler_totals()[0]): spin(0.1)
    """
    assert_is_sampled(profile_source(script(PRELUDE, source), env=signal_code))


def test_a_handler_of_pythons_that_a_library_puts_back_gets_nothing(run_both_ways, signal_code):
    source = """
        signal.signal(signal.SIGURG, lambda *_: print("urgent"))
        library = load()
        library.install(CHAINS, SA_RESTART)
        spin(0.1)
        library.restore()
        spin(0.1)
        urge(library)
    """
    assert run_both_ways(source, signal_code).stdout.endswith("urgent\n" * 3 + "[0]\n")


def test_loading_waits_for_no_python_callback_of_the_dynamic_linker(run_both_ways, signal_code):
    source = """
        inside, loaded = threading.Event(), threading.Event()
        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
        def visit(*_):
            inside.set()
            loaded.wait(0.2)
            return 1
        threading.Thread(target=libc.dl_iterate_phdr, args=[visit, None]).start()
        inside.wait()
        ctypes.CDLL(None)
        loaded.set()
    """
    run_both_ways(source, signal_code)


def test_a_constructor_may_fork_while_another_thread_loads(run_both_ways, signal_code):
    source = """
        import warnings; warnings.simplefilter("ignore")
        inside = threading.Event()
        @ctypes.CFUNCTYPE(None)
        def construct():
            inside.set()
            for _ in range(20):
                time.sleep(0.01)
                if not os.fork(): os._exit(0)
                os.wait()
        import _imp
        os.environ["CALL_ON_LOAD"] = str(ctypes.cast(construct, ctypes.c_void_p).value)
        loader = threading.Thread(target=libc.dlopen, args=[os.environb[b"SIGNAL_CODE"], 2])
        loader.start()
        inside.wait()
        _imp.exec_dynamic(type(sys)("empty"))  # an import's step after its own dlopen
        loader.join()
    """
    run_both_ways(source, signal_code)


def test_a_child_of_a_callback_of_the_dynamic_linker_may_open_a_loaded_library(run_both_ways):
    source = """
        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
        def visit(*_):
            if not os.fork():
                signal.alarm(20); ctypes.CDLL(None); os._exit(0)
            print(os.wait()[1])
            return 1
        libc.dl_iterate_phdr(visit, None)
    """
    assert run_both_ways(source, {}).stdout.endswith("0\n")


def test_a_handler_may_change_its_stack_while_the_sampler_holds_its_lock(
    profile_source, signal_code
):
    source = """
        library = load()
        ctypes.c_int.in_dll(library, "interrupts_timers").value = 1
        signal.pthread_sigmask(signal.SIG_BLOCK, [])
        print(count(library, "timers_interrupted"))
    """
    preloaded = {**signal_code, "LD_PRELOAD": signal_code["SIGNAL_CODE"]}
    run = profile_source(script(PRELUDE, source), env=preloaded)
    assert (run.returncode, run.stdout) == (0, "1\n")


@pytest.mark.parametrize("is_on_from_the_start", [True, False])
def test_faulthandlers_stack_protects_a_full_main_stack(
    run_both_ways, signal_code, is_on_from_the_start
):
    source = """
        import faulthandler
        library = load()
        faulthandler.is_enabled() or faulthandler.enable()
        library.burn_at_end_of_stack(1024, 100)
    """
    run_both_ways(source, {**signal_code, "PYTHONFAULTHANDLER": "1" * is_on_from_the_start})


STACKS = {
    "of any size through ctypes": """
        for size in (2048, FRAME, FRAME + 512, 8192, 16384):
            use_signal_stack(size)
            spin(0.06)
    """,
    "of any size, unseen": """
        library = load()
        for size in (2048, FRAME, FRAME + 512, 8192, 16384):
            in_thread(lambda: (print(library.use_signal_stack(size, True)), spin(0.06)))
    """,
    "on load": "os.environ['STACK_ON_LOAD'] = '2048'; load(); spin(0.2)",
    "on import, once the signal uses alternate stacks": """
        threading.stack_size(1 << 17)
        in_thread(lambda: None)
        os.environ["STACK_ON_LOAD"] = "2048"
        sys.path.append(os.path.dirname(os.environ["SIGNAL_CODE"]))
        try: import signal_code
        except ImportError: spin(0.2)  # it is no module, but its constructor has run
    """,
    "on a thread with a small stack": """
        library = load()
        threading.stack_size(1 << 17)
        in_thread(lambda: (spin(0.02), print(library.use_signal_stack(2048, False)), spin(0.2)))
    """,
    "with a handler running on it": """
        library = load()
        for room in (1024, 8192 - FRAME, 6000):
            if room > 0 and library.use_signal_stack(FRAME + room, False) == 0:
                print(library.burn_in_handler(room - 800, 40))
        spin(0.2)
    """,
    "with a handler that comes later": """
        library = load()
        library.use_signal_stack(FRAME + 6000, False)
        spin(0.2)
        print(library.burn_in_handler(5000, 60))
    """,
    "with Python's handler running on it": """
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.raise_signal(signal.SIGALRM)  # binding its calls takes more stack
        use_signal_stack(FRAME + 1024)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        spin(0.3)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """,
}


@pytest.mark.parametrize("name", STACKS)
def test_a_small_signal_stack(run_both_ways, signal_code, name):
    assert_is_sampled(run_both_ways(STACKS[name], signal_code))


@pytest.mark.parametrize(
    "call",
    [
        "burn_on_fiber(0, 700, 100, False)",
        "burn_on_fiber(0, FRAME + 1024, 100, True)",
        "burn_on_fiber(300, 700, 100, True)",
    ],
    ids=["full", "unseen, with room for the kernel's frame", "unseen, and full later"],
)
def test_a_fiber_with_little_stack_left(run_both_ways, signal_code, call):
    run = run_both_ways(f"in_thread(lambda: load().{call})  # on the fiber", signal_code)
    assert_is_sampled(run, "# on the fiber")


GO_WORKS = """
    print(go.Burn(100))  # in Go
    spin(0.1)
    go.Collect(3)
"""

GO_LOADERS = {
    "ctypes": "go = load('GO_CODE')",
    "cffi": """
        import cffi
        ffi = cffi.FFI()
        ffi.cdef("int Burn(int); void Collect(int);")
        go = ffi.dlopen(os.environ["GO_CODE"])
    """,
    "import": """
        sys.path.append(os.path.dirname(os.environ["GO_CODE"]))
        import go_code
        go = load("GO_CODE")
    """,
    "after another": """
        first = load("GO_CODE", copy="first")
        go = load("GO_CODE")
        print(first.Burn(50))
    """,
}


@pytest.mark.parametrize("name", GO_LOADERS)
def test_go_works_and_is_sampled(run_both_ways, go_code, name):
    if name == "cffi" and not importlib.util.find_spec("cffi"):
        pytest.skip("needs cffi")
    run = run_both_ways(script(GO_LOADERS[name], GO_WORKS), go_code)
    assert_is_sampled(run)
    assert_is_sampled(run, "# in Go")
    assert run.line("# in Go")["python_s"] < run.line("# in Go")["native_s"]


BESIDE_GO = {
    "calls back, and starts programs": """
        go.CallOnGoroutine(ctypes.CFUNCTYPE(None)(lambda: (spin(0.2), go.Collect(1))))
        print(go.RunProgram(), flush=True)
        print(os.waitpid(os.spawnlp(os.P_NOWAIT, "true", "true"), 0)[1], flush=True)
        os.execlp("echo", "echo", "replaced")
    """,
    "loses its handler": """
        signal.signal(signal.SIGURG, signal.SIG_DFL)
        print(go.Burn(100))
        load().install(0, 0)
        print(go.Burn(100))
        spin(0.1)
    """,
    "meets tiny signal stacks": """
        library = load()
        in_thread(lambda: (spin(0.02), use_signal_stack(2048), spin(0.1)))
        in_thread(lambda: (spin(0.02), print(library.use_signal_stack(2048, False)), spin(0.1)))
        library.call_on_helper_with_tiny_stack(ctypes.CFUNCTYPE(None)(lambda: spin(0.1)))
        os.environ["STACK_ON_LOAD"] = "2048"
        in_thread(lambda: (load(copy="second"), spin(0.1)))
        go.Collect(3)
    """,
}


@pytest.mark.parametrize("name", BESIDE_GO)
def test_go(run_both_ways, go_code, name):
    source = script("import warnings; warnings.simplefilter('ignore')", GO_LOADERS["ctypes"])
    assert_is_sampled(run_both_ways(script(source, BESIDE_GO[name]), go_code))


@pytest.mark.parametrize("is_loaded_first", [True, False])
def test_go_under_the_api(run_in_folder, write_script, go_code, is_loaded_first):
    source = f"""
        import scaleprof
        if {is_loaded_first}: load("GO_CODE")
        for _ in range(2):
            with scaleprof.profile() as run:
                go = load("GO_CODE")
                assert go.Burn(100)  # in Go
                go.Collect(2)
            go.Collect(2)
            print(any(row.native_s > 0 and "# in Go" in row.source for row in run.profile.lines))
            print([warning for warning in run.profile.warnings if "SIGURG" in warning])
    """
    write_script(script(PRELUDE, source))
    run = run_in_folder(sys.executable, "script.py", env=go_code)
    assert (run.returncode, run.stdout) == (0, "True\n[]\n" * 2), run.stderr


@pytest.mark.timing
def test_time_beside_go_and_a_tiny_signal_stack_is_on_its_line(profile_source, go_code):
    source = """
        go = load("GO_CODE")
        go.Burn(400)  # in Go
        in_thread(lambda: (use_signal_stack(2048), spin(0.4)))
    """
    run = profile_source(script(PRELUDE, source), env=go_code)
    assert run.line("# in Go")["native_s"] == pytest.approx(0.4, abs=0.05)
    assert cpu(run.line("# spinning")) == pytest.approx(0.4, abs=0.05)


BUSY_THREAD = """
    def compute():
        while True: sum(range(1000))
    busy = threading.Thread(target=compute, daemon=True)
    busy.start()
"""


ONCE_MAIN_SLEEPS = """
    def once_main_sleeps(seconds):
        clock = time.pthread_getcpuclockid(threading.main_thread().ident)
        while True:
            used = time.clock_gettime_ns(clock)
            time.sleep(seconds)
            with open(f"/proc/self/task/{os.getpid()}/stat") as file:
                if ") S " in file.read() and time.clock_gettime_ns(clock) == used: return
"""


def test_any_wait_ends_for_a_signal_that_a_sampled_thread_took(profile_source, signal_code):
    """By itself that happens to about 1 in 50 signals for the process."""
    source = """
        import select
        library, never, (reader, _) = load(), threading.Lock(), os.pipe()
        def ring(*_): raise LookupError
        signal.signal(signal.SIGALRM, ring)
        def send():
            once_main_sleeps(0.01)
            library.burn(30)
            library.take_signal_for_process(signal.SIGALRM)
        for wait in 2 * (
            never.acquire, lambda: time.sleep(999), lambda: os.read(reader, 1),
            lambda: select.select([reader], [], []), signal.pause,
        ):
            try:
                threading.Thread(target=send).start()
                while True: wait()
            except LookupError:
                print("woken")
    """
    run = profile_source(script(PRELUDE, ONCE_MAIN_SLEEPS, source), env=signal_code)
    assert (run.returncode, run.stdout) == (0, "woken\n" * 10)


def test_a_signal_for_another_thread_leaves_the_main_one_asleep(run_both_ways):
    source = """
        signal.signal(signal.SIGALRM, lambda *_: print("alarm"))
        def send():
            once_main_sleeps(1)
            spin(0.03)
            signal.raise_signal(signal.SIGALRM)
            time.sleep(0.2)
            print("sent")
        in_thread(send)
    """
    assert run_both_ways(script(ONCE_MAIN_SLEEPS, source), {}).stdout.endswith("sent\nalarm\n")


def test_compiled_code_that_waits_on_is_not_interrupted_again_and_again(run_both_ways, signal_code):
    source = """
        signal.signal(signal.SIGALRM, lambda *_: print("alarm"))
        library = load()
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        print(library.interruptions_of_a_sleep(300) <= 2)
    """
    run_both_ways(script(BUSY_THREAD, source), signal_code)


def test_a_signal_during_compiled_work_does_not_end_the_wait_after_it(run_both_ways, signal_code):
    source = """
        signal.signal(signal.SIGALRM, lambda *_: None)
        print(load().interruptions_after_a_signal(signal.SIGALRM))
    """
    assert run_both_ways(script(BUSY_THREAD, source), signal_code).stdout.endswith("0\n")


def test_a_signal_that_the_main_thread_blocks_leaves_it_asleep(run_both_ways):
    source = """
        signal.signal(signal.SIGALRM, lambda *_: None)
        reader, writer = os.pipe()
        def naps_of_the_observer():
            own, total = {os.getpid(), threading.get_native_id()}, 0
            for tid in {*map(int, os.listdir("/proc/self/task"))} - own:
                with open(f"/proc/self/task/{tid}/status") as file:
                    total += int(file.read().split("voluntary_ctxt_switches:")[1].split()[0])
            return total
        def send():
            once_main_sleeps(0.05)
            naps = naps_of_the_observer()
            while naps and naps_of_the_observer() < naps + 6: time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGALRM)
            spin(0.2)
            os.write(writer, b"x")
        threading.Thread(target=send).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        print(libc.read(reader, ctypes.create_string_buffer(1), 1))
    """
    assert run_both_ways(script(ONCE_MAIN_SLEEPS, source), {}).stdout.endswith("1\n")


def test_a_thread_that_blocks_every_signal_keeps_its_mask(run_both_ways):
    source = """
        import hmac
        from multiprocessing import resource_sharer
        new = hmac.new
        def look(*arguments):
            if threading.current_thread() is not threading.main_thread():
                masks.append(signal.SIGURG in signal.pthread_sigmask(signal.SIG_BLOCK, []))
                spin(0.1)
            return new(*arguments)
        hmac.new, masks = look, []
        resource_sharer.DupFd(1).detach()
        print(masks)
    """
    assert_is_sampled(run_both_ways(source, {}))


@pytest.mark.parametrize(("stall_ms", "has_gone_on"), [(1600, 1), (-1, 0)], ids=["slow", "stuck"])
def test_finalization_waits_for_a_handler_that_can_still_end(
    profile_source, signal_code, stall_ms, has_gone_on
):
    source = f"""
        library = load()
        ctypes.c_int.in_dll(library, "stall_ms").value = {stall_ms}
        threading.Thread(target=library.burn, args=[999_000], daemon=True).start()
        while not count(library, "has_stalled"): time.sleep(0.01)
        class Last:
            def __del__(self, write=os.write, flag=ctypes.c_int.in_dll(library, "has_gone_on")):
                write(1, b"%d" % flag.value)
        sys.last = Last()
    """
    preloaded = {**signal_code, "LD_PRELOAD": signal_code["SIGNAL_CODE"]}
    run = profile_source(script(PRELUDE, source), env=preloaded)
    assert (run.returncode, run.stdout) == (0, str(has_gone_on))
