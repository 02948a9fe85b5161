"""Programs that take signals, descriptors, limits or the standard library for themselves."""

import os
import subprocess
import sys

import pytest
from conftest import SCALEPROF
from helpers import SPIN, cpu, script
from test_unchanged import assert_same

PRELUDE = script(
    SPIN,
    """
    import ctypes, os, resource, signal, sys, threading
    libc, library = ctypes.CDLL(None, use_errno=True), ctypes.CDLL(os.environ["LIBRARY"])
    CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    counted = ctypes.c_int.in_dll(library, "signals_counted")
    everything = ctypes.create_string_buffer(128)
    libc.sigfillset(everything)

    def in_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    def in_child(work):
        sys.stdout.flush()
        if os.fork() == 0:
            work()
            sys.stdout.flush()
            os._exit(0)
        print(os.wait()[1])

    def use_up_descriptors(soft, hard):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        try:
            while True: last = os.dup(0)
        except OSError:
            print(last)
    """,
)

# Each spins for 0.3 s, all of which is on its line.
STILL_SAMPLED = {
    "forks with no address space left": """
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 20),) * 2)
        in_child(lambda: spin(0.3))
    """,
    "resets every signal": """
        for number in CATCHABLE: signal.signal(number, signal.SIG_DFL)
        spin(0.3)
    """,
    "ignores every signal": """
        for number in CATCHABLE: signal.signal(number, signal.SIG_IGN)
        spin(0.3)
        print(signal.getsignal(signal.SIGURG))
    """,
    "passes ignored signals on to other programs": """
        import subprocess
        for number in CATCHABLE - {signal.SIGCHLD}: signal.signal(number, signal.SIG_IGN)
        show = ["grep", "SigIgn", "/proc/self/status"]
        subprocess.run(show)
        spin(0.3)
        os.waitpid(os.posix_spawnp("grep", show, {}), 0)
        os.execvp("grep", show)
    """,
    "may queue no signal": """
        resource.setrlimit(resource.RLIMIT_SIGPENDING, (0, 0)); in_thread(lambda: spin(0.3))
    """,
    "blocks signals in one thread while another changes the handler": """
        def churn():
            before = ctypes.create_string_buffer(128)
            for _ in range(40_000):
                libc.pthread_sigmask(signal.SIG_BLOCK, everything, before)
                assert library.first_pending() == 0
                libc.pthread_sigmask(signal.SIG_SETMASK, before, None)
                libc.signal(signal.SIGURG, None)
        threads = [threading.Thread(target=churn) for _ in range(2)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        spin(0.3)
    """,
    "changes handlers and masks from many threads while it forks": """
        import warnings
        warnings.simplefilter("ignore")
        def churn():
            before = ctypes.create_string_buffer(128)
            for turn in range(300):
                libc.pthread_sigmask(signal.SIG_BLOCK, everything, before)
                assert library.first_pending() == 0
                libc.pthread_sigmask(signal.SIG_SETMASK, before, None)
                libc.signal(signal.SIGURG, None)
                if turn % 30 == 0: os.waitpid(os.fork() or os._exit(0), 0)
        threads = [threading.Thread(target=churn) for _ in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        spin(0.3)
    """,
    "handles every signal through ctypes": """
        for number in CATCHABLE: libc.signal(number, library.count_signal)
        spin(0.3)
        print(counted.value)
    """,
    "native code handles every signal": """
        library.handle_every_signal(True)
        spin(0.3)
        print(counted.value)
    """,
    "passes its mask to a thread": """
        signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        in_thread(lambda: (spin(0.3), print(signal.sigpending())))
    """,
    "native code resets every signal": "library.handle_every_signal(False); spin(0.3)",
    "native code resets the handler for moments": """
        for _ in range(10): library.burn_with_handler_reset(2)
        spin(0.3)
    """,
    "asks ctypes for the handler": """
        action = ctypes.create_string_buffer(256)
        libc.sigaction(signal.SIGURG, None, action)
        print(action.raw[:8])
        spin(0.3)
    """,
    "has every timer and a wake-up descriptor": """
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer)
        for timer, number in enumerate((signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)):
            signal.signal(number, lambda *_: None)
            signal.setitimer(timer, 0.05)
        spin(0.3)
        print(sorted(os.read(reader, 999)))
    """,
    "a thread waits for every signal": """
        def wait():
            signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
            print(signal.sigtimedwait(CATCHABLE, 0.4))
        threading.Thread(target=wait).start()
        spin(0.3)
    """,
    "pauses while a thread works": """
        signal.signal(signal.SIGUSR1, lambda *_: print("woken"))
        def work():
            spin(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        threading.Thread(target=work).start()
        signal.pause()
        print("after the pause")
    """,
    "native code unblocks what Python blocked": """
        signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        library.change_mask(signal.SIG_UNBLOCK)
        spin(0.3)
    """,
    "closes every descriptor": """
        os.closerange(3, 1 << 16)
        spin(0.3)
        print(os.open(os.devnull, os.O_RDONLY), flush=True)
        os.closerange(0, 3)
    """,
    "uses up its descriptors, then starts a thread": """
        use_up_descriptors(64, 64)
        in_thread(lambda: spin(0.3))
    """,
    "reaches its soft limits, then forks": """
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        use_up_descriptors(64, 128)
        limits = resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE
        in_child(lambda: (spin(0.3), print(list(map(resource.getrlimit, limits)))))
    """,
    "may write no file": """
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        spin(0.3)
    """,
    "runs threads on the smallest stacks": """
        threading.stack_size(65536 if sys.version_info >= (3, 14) else 32768)
        for _ in range(30): in_thread(lambda: spin(0.01))
    """,
    "replaces the standard library": """
        import atexit, builtins, _thread
        def refuse(*_, **__): os.write(1, b"a replaced function was called\\n")
        fork, wait, leave, start = os.fork, os.wait, os._exit, _thread.start_new_thread
        done = _thread.allocate_lock()
        for module in (os, time, signal, _thread, threading, atexit, sys.modules["posix"]):
            for name, value in list(vars(module).items()):
                if callable(value) and name not in ("write", "thread_time", "_shutdown"):
                    setattr(module, name, refuse)
        builtins.open = builtins.__import__ = refuse
        done.acquire()
        start(lambda: (spin(0.3), done.release()), ())
        done.acquire()
        leave(0)
    """,
    "empties sys.modules, the path and the environment": """
        import atexit
        atexit._clear(); os.environ.clear(); sys.path.clear(); sys.modules.clear()
        in_child(lambda: spin(0.3))
    """,
    "watches threads start and fail": """
        import _thread
        def fail(): raise LookupError
        def audit(event, arguments):
            if event == "_thread.start_new_thread":
                print(arguments[0] == fail, arguments[0].__name__, arguments[0] in {fail})
        sys.addaudithook(audit)
        seen = threading.Event()
        def hook(report):
            print(type(report.object), report.exc_type, report.err_msg.partition(" 0x")[0])
            seen.set()
        sys.unraisablehook = hook
        _thread.start_new_thread(fail, ())
        seen.wait()
        spin(0.3)
    """,
    "gets wrapped functions wrong": """
        for call in (
            lambda: os._exit("no"), lambda: os._exit(1 << 40), lambda: os.execv("/none", ["x"]),
            lambda: signal.sigwait([999]), lambda: libc.signal(object()), lambda: libc.unshare(1.0),
        ):
            try: call()
            except Exception: __import__("traceback").print_exc()
        print(libc.sigaction(-1, None, None), ctypes.get_errno())
        spin(0.3)
    """,
    "reads errno itself": """
        libc.__errno_location.restype = ctypes.POINTER(ctypes.c_int)
        errno, plain = libc.__errno_location(), ctypes.CDLL(None)
        unshare, action = plain.unshare, plain.sigaction
        for call in (lambda: unshare(0), lambda: unshare(-1), lambda: action(23, None, None)):
            errno[0] = 0
            print(call(), errno[0])
        spin(0.3)
    """,
    "subclasses foreign functions": """
        class Function(ctypes._CFuncPtr):
            _flags_, _restype_ = libc._FuncPtr._flags_, ctypes.c_int
            def __buffer__(self, flags): print("asked for its buffer")
        print(Function(("abs", libc))(-3))
        spin(0.3)
    """,
    "makes a user namespace through ctypes": """
        print(libc.unshare(0x10000000), ctypes.get_errno())
        spin(0.3)
    """,
    "daemonizes, and is waited for by a pipe": """
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                os.chdir("/"); os.closerange(0, 3); spin(0.3)
            os._exit(0)
        os.close(writer)
        print(os.read(reader, 1), os.wait()[1])
    """,
    "execs from a thread": """
        in_thread(lambda: (spin(0.3), os.execvp("echo", ["echo", "replaced"])))
    """,
    "ends its main thread alone": "spin(0.3); print('done', flush=True); libc.pthread_exit(None)",
    "hands descriptors over as a data loader does": """
        import hmac
        from multiprocessing import resource_sharer
        new = hmac.new
        def slow(*arguments):
            if threading.current_thread() is not threading.main_thread() and not counted.value:
                counted.value = 1
                spin(0.3)
            return new(*arguments)
        hmac.new = slow
        print(resource_sharer.DupFd(0).detach() > 2)
    """,
}

# Each spins for 0.3 s where it cannot be sampled. The warning has the given words.
UNSAMPLED = {
    "handles every signal": (
        "took SIGURG",
        """
        for number in CATCHABLE: signal.signal(number, lambda number, _: print(number))
        in_thread(lambda: spin(0.3))
        """,
    ),
    "has faulthandler answer the signal": (
        "took SIGURG",
        "import faulthandler; faulthandler.register(signal.SIGURG); spin(0.3)",
    ),
    "has asyncio answer the signal": (
        "took SIGURG",
        """
        import asyncio
        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGURG, print, "urgent")
            spin(0.3)
            os.kill(os.getpid(), signal.SIGURG)
            await asyncio.sleep(0.1)
        asyncio.run(main())
        """,
    ),
    "handles a signal that was already waiting": (
        "blocked SIGURG",
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        os.kill(os.getpid(), signal.SIGURG)
        spin(0.3)
        signal.signal(signal.SIGURG, lambda *_: print("urgent"))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CATCHABLE)
        """,
    ),
    "passes its mask to a child": (
        "blocked SIGURG",
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        in_child(lambda: (spin(0.3), print(signal.sigpending())))
        """,
    ),
    "blocks every signal through ctypes": (
        "blocked SIGURG",
        """
        libc.sigprocmask(signal.SIG_BLOCK, everything, None)
        for _ in range(60):
            spin(0.005)
            print(library.first_pending())
        """,
    ),
    "native code blocks every signal": (
        "blocked SIGURG",
        """
        library.change_mask(signal.SIG_BLOCK)
        spin(0.3)
        print(library.first_pending(), os.open(os.devnull, os.O_RDONLY))
        """,
    ),
    "native code blocks every signal, and the last thread leaves output to flush": (
        "blocked SIGURG",
        """
        libc.fdopen.restype = ctypes.c_void_p
        libc.fputs(b"buffered", ctypes.c_void_p(libc.fdopen(1, b"w")))
        library.change_mask(signal.SIG_BLOCK)
        spin(0.3)
        libc.pthread_exit(None)
        """,
    ),
    "native code blocks every signal, then forks and makes a user namespace": (
        "blocked SIGURG",
        """
        library.change_mask(signal.SIG_BLOCK)
        spin(0.2)
        in_child(lambda: spin(0.1))
        spin(0.1)
        print(libc.unshare(0x10000000), ctypes.get_errno())
        """,
    ),
    "native code blocks what Python waits for": (
        "blocked SIGURG",
        """
        library.change_mask(signal.SIG_BLOCK)
        for _ in range(60):
            spin(0.005)
            print(signal.sigtimedwait(CATCHABLE, 0))
        """,
    ),
    "waits in native code for what it has blocked": (
        "blocked SIGURG",
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for _ in range(320):
            spin(0.001)
            assert libc.sigtimedwait(everything, None, (ctypes.c_long * 2)(0, 1_000_000)) == -1
        """,
    ),
    "forks with no descriptor left": (
        "not profiled",
        "use_up_descriptors(64, 64); in_child(lambda: spin(0.3))",
    ),
    "forks where it may write no file": (
        "ulimit -f",
        """
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        in_child(lambda: spin(0.3))
        """,
    ),
    "leaves the work to another program": (
        "not profiled",
        """
        import subprocess
        with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as shell:
            while int(open(f"/proc/{shell.pid}/stat").read().split()[13]) < 40: time.sleep(0.05)
            shell.kill()
        """,
    ),
}


@pytest.fixture
def run_both_ways(run_in_folder, scaleprof, write_script, native_library):
    def run(source):
        write_script(script(PRELUDE, "print('started', flush=True)", source))
        profiled = assert_same(
            run_in_folder, scaleprof, env=native_library, stdin=subprocess.DEVNULL
        )
        assert profiled.returncode == 0, profiled.stderr
        return profiled

    return run


@pytest.mark.parametrize("name", STILL_SAMPLED)
def test_it_is_unchanged_and_sampled(run_both_ways, name):
    run = run_both_ways(STILL_SAMPLED[name])
    assert cpu(run.line("# spinning")) == pytest.approx(0.3, abs=0.08)


@pytest.mark.parametrize("name", UNSAMPLED)
def test_it_is_unchanged_and_the_gap_is_told(run_both_ways, name):
    words, source = UNSAMPLED[name]
    profile = run_both_ways(source).profile
    assert profile["unattributed_cpu_s"] > 0.27
    assert any(words in warning for warning in profile["warnings"]), profile["warnings"]


def test_a_process_that_may_start_no_thread_is_told_to_lack_its_waits(run_both_ways):
    run = run_both_ways("""
        if os.getuid() == 0: os.setuid(65534)  # the limit does not bind root
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        try: os.fork()
        except OSError as error: print(error)
        spin(0.3)
    """)
    assert cpu(run.line("# spinning")) == pytest.approx(0.3, abs=0.08)
    assert ["times its waits" in warning for warning in run.profile["warnings"]] == [True]


def test_a_preloaded_io_library_never_hears_of_our_descriptors(profile_source, native_library):
    source = """
        library.change_mask(signal.SIG_BLOCK)
        closed = ctypes.c_int.in_dll(library, "closings")
        before = closed.value
        spin(0.3)
        os.close(0)
        print(closed.value - before)
    """
    preloaded = {**native_library, "LD_PRELOAD": native_library["LIBRARY"]}
    assert profile_source(script(PRELUDE, source), env=preloaded).stdout == "1\n"


def test_sampling_resumes_after_native_code_unblocks(run_both_ways):
    run = run_both_ways("""
        library.change_mask(signal.SIG_BLOCK)
        spin(0.2)
        library.change_mask(signal.SIG_UNBLOCK)
        spin(0.4)
    """)
    assert cpu(run.line("# spinning")) == pytest.approx(0.38, abs=0.06)


@pytest.mark.parametrize(
    ("name", "header", "encoding"),
    [
        (os.fsdecode(b"not utf-8 \xff\xfe.py"), "", "utf-8"),
        ("line\nbreak <b>[red] {pid} %s.py", "", "utf-8"),
        ("no ending", "", "utf-8-sig"),
        ("japanese.py", "# coding: shift_jis", "shift_jis"),
        ("cyrillic.py", "# -*- coding: koi8-r -*-\r", "koi8-r"),
        ("escaped.py", "# coding: raw_unicode_escape", "raw_unicode_escape"),
    ],
    ids=range(6),
)
def test_any_file_name_and_encoding_is_reported(tmp_path, scaleprof, name, header, encoding):
    source = header + SPIN.replace("# spinning", "# spinning Ж") + "spin(0.1); print('ran')"
    (tmp_path / name).write_bytes(source.encode(encoding))
    run = scaleprof(name)
    assert (run.returncode, run.stdout) == (0, "ran\n")
    assert "could not" not in run.stderr
    busiest = max(run.profile["lines"], key=cpu)
    assert (busiest["file"], busiest["source"][-10:]) == (str(tmp_path / name), "spinning Ж")
    assert (tmp_path / "scaleprof.html").exists()


@pytest.mark.parametrize(
    "name", ["", "/", "/dev/zero", "/dev/stdin", "pipe", "\ud800", "a\0b", "x" * 9000], ids=range(8)
)
def test_code_may_claim_any_file_name(profile_source, tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    rename = f"spin.__code__ = spin.__code__.replace(co_filename={name!a}, co_name={name!a})"
    flat_spin = SPIN.replace("[n * n % 7 for n in range(3000)]", "sum(range(3000))")
    run = profile_source(script(flat_spin, rename, "spin(0.2)"))
    assert (run.returncode, run.profile["warnings"]) == (0, [])
    assert "could not" not in run.stderr
    assert sum(map(cpu, run.profile["lines"])) == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize(
    "setting",
    ["ulimit -s 128", "ulimit -n 16", "ulimit -S -f 1000", "trap '' HUP INT CHLD URG", "exec <&-"],
)
def test_what_the_shell_set_reaches_the_program(run_in_folder, write_script, setting):
    body = """
        import os, resource, signal, threading
        print([resource.getrlimit(kind) for kind in range(16)], os.listdir("/proc/self/fd"))
        print([signal.getsignal(number) for number in signal.valid_signals()])
        threading.Thread(target=spin, args=[0.2]).start()
    """
    write_script(script(SPIN, body))
    shell = ["bash", "-c", f'{setting}; exec "$@"', "bash"]
    plain = run_in_folder(*shell, sys.executable, "script.py")
    run = run_in_folder(*shell, *SCALEPROF, "--quiet", "script.py")
    assert (run.returncode, run.stdout, run.stderr) == (0, plain.stdout, "")
    assert cpu(run.line("# spinning")) == pytest.approx(0.2, abs=0.05)


def test_the_other_end_of_a_pipe_sees_the_program_close_it(tmp_path, write_script):
    write_script("""
        import os, sys
        for descriptor in (1, int(sys.argv[1])): os.close(descriptor)
        sys.exit(len(os.read(0, 1)) if __import__("select").select([0], [], [], 20)[0] else 99)
    """)
    reader, writer = os.pipe()
    command = [*SCALEPROF, "--quiet", "script.py", str(writer)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [writer]}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as launcher, open(reader, "rb") as extra:
        os.close(writer)
        assert (launcher.stdout.read(), extra.read()) == (b"", b"")
        launcher.stdin.close()
    assert launcher.returncode == 0
