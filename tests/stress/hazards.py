"""Each hazard takes a random generator, works for some milliseconds, and checks its own result."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import signal
import subprocess
import sys
import threading
import time

from stress import made_code

_INTERPRETERS = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
_CHILD = [sys.executable, "-m", "stress.program"]
_libc = ctypes.CDLL(None)


@functools.cache
def _expected(count):
    return sum(n * n % 7 + n % 3 for n in range(count))


def work(random, rounds=1):
    for _ in range(rounds):
        count = random.choice((10, 500, 4000))
        assert made_code.run_and_drop(random.randrange(made_code.KINDS), count) == _expected(count)


def code_objects(random):
    work(random, 80)


def line_tables(random):
    """Tools that rewrite code can leave anything in its table."""
    code = compile("for n in range(3000):\n if n % 3:\n  n * n", "<scrambled>", "exec")
    for _ in range(20):
        table = random.randbytes(random.choice((0, 1, 7, 40, 5000)))
        exec(code.replace(co_linetable=table, co_firstlineno=random.choice((0, 2**31 - 1))), {})


def _fresh(random):
    return type(random)(random.getrandbits(64))


def threads(random):
    crowd = [threading.Thread(target=work, args=[_fresh(random), n % 4]) for n in range(24)]
    for thread in crowd:
        thread.start()
    for thread in crowd:
        thread.join()


def native_threads(random):
    """Python has not started these, so each gets a thread state for one call."""
    own = _fresh(random)
    entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: work(own, 12))
    handles = [ctypes.c_ulong() for _ in range(3)]
    for handle in handles:
        assert _libc.pthread_create(ctypes.byref(handle), None, entry, None) == 0
    for handle in handles:
        assert _libc.pthread_join(handle, None) == 0


def native_pools(random):
    """These threads never run Python. Each spins on a lock until it is let go."""
    spinning = ctypes.CDLL("libc.so.6")  # a sanitizer's own would find a lock that is never freed
    pool = [(ctypes.c_ulong(), ctypes.pointer(ctypes.c_int())) for _ in range(2)]
    for handle, lock in pool:
        spinning.pthread_spin_init(lock, 0)
        spinning.pthread_spin_lock(lock)
        assert (
            _libc.pthread_create(ctypes.byref(handle), None, spinning.pthread_spin_lock, lock) == 0
        )
    time.sleep(0.02)
    work(random, 10)
    for handle, lock in pool:
        spinning.pthread_spin_unlock(lock)
        assert _libc.pthread_join(handle, None) == 0


def _relay(depth):
    with contextlib.suppress(KeyError):
        yield from _relay(depth - 1) if depth else range(20)


async def _nested(depth):
    return 1 + await _nested(depth - 1) if depth else 0


def generators(random):
    for _ in range(300):
        depth = random.randrange(12)
        assert sum(_relay(depth)) == 190
        unfinished = _relay(depth)
        next(unfinished)
        if depth % 2:
            with contextlib.suppress(StopIteration):
                unfinished.throw(KeyError)
        try:
            _nested(depth).send(None)
        except StopIteration as end:
            result = end.value
        assert result == depth


async def _ticks(count):
    for n in range(count):
        await asyncio.sleep(0.001 * (n % 2))
        yield n


async def _task(random):
    async for n in _ticks(random.randrange(8)):
        work(random, n == 4)


def tasks(random):
    async def churn():
        crowd = [asyncio.ensure_future(_task(random)) for _ in range(80)]
        await asyncio.sleep(0.002)
        for task in random.sample(crowd, 30):
            task.cancel()
        results = await asyncio.gather(*crowd, return_exceptions=True)
        assert not any(isinstance(result, Exception) for result in results)

    asyncio.run(churn())


def _descend(depth, fails):
    if depth:
        return _descend(depth - 1, fails) + 1
    if fails:
        raise KeyError
    return 0


def _descend_through_c(depth):
    return sum(map(_descend_through_c, [depth - 1])) + 1 if depth else 0


def recursion(random):
    """Blocks of frames are mapped and unmapped on the way."""
    for _ in range(25):
        depth = random.choice((150, 600, 1100, 3000))
        with contextlib.suppress(KeyError):
            assert _descend(depth, fails=random.random() < 0.3) == depth
        assert _descend_through_c(100) == 100


def allocations(random):
    blocks = [bytearray(random.randrange(1 << 20)) for _ in range(30)]
    for block in blocks:
        block.extend(bytes(random.randrange(1 << 19)))
        blocks[0] = [str(n) for n in range(2000)]
    gc.collect(1)


def masks(random):
    for _ in range(20):
        blocked = random.choice(({signal.SIGURG}, signal.valid_signals(), {signal.SIGUSR1}))
        before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        work(random)
        assert signal.SIGURG not in signal.sigpending()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        work(random)


def native_masks(random):
    """No function of Python's or libc's is called, so only the observer can notice."""
    call = {"x86_64": 14, "aarch64": 135}[os.uname().machine]  # rt_sigprocmask
    ours = ctypes.byref(ctypes.c_uint64(1 << signal.SIGURG - 1))
    for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK):
        assert _libc.syscall(call, how, ours, None, ctypes.c_size_t(8)) == 0
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            work(random)


def handlers(random):
    """The program takes the sampler's signal, and must get its own one and no other."""
    received = []
    for _ in range(5):
        before = signal.signal(signal.SIGURG, lambda *_: received.append(1))
        work(random, 3)
        signal.raise_signal(signal.SIGURG)
        signal.signal(signal.SIGURG, before)
        work(random, 3)
    assert len(received) == 5


def _in_child(random, finish):
    own = _fresh(random)
    if not (pid := os.fork()):
        try:
            work(own, own.choice((0, 5, 40)))
            finish(own)
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    work(random, 5)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def forks(random):
    assert _in_child(random, random.choice((work, threads, generators))) == 0
    assert _in_child(random, lambda _: os.kill(os.getpid(), signal.SIGKILL)) == -signal.SIGKILL


def execs(random):
    command = random.choice((["true"], [sys.executable, "-c", "sum(range(300_000))"]))
    assert _in_child(random, lambda _: os.execvp(command[0], command)) == 0
    with contextlib.suppress(FileNotFoundError):
        os.execv("/nonexistent", ["nonexistent"])


def shutdowns(random):
    seed = str(random.getrandbits(32))
    assert subprocess.run([*_CHILD, "shutdown", "--seed", seed]).returncode == 0


def subinterpreters(random):
    interpreters = importlib.import_module(_INTERPRETERS)
    other = interpreters.create()
    source = made_code.source_of(0) + f"outer_{made_code.tag_of(0)}({random.randrange(50_000)})"
    assert interpreters.run_string(other, source) is None
    interpreters.destroy(other)
    time.sleep(0.001)


FOR_ANY_THREAD = (
    *(code_objects, line_tables, threads, native_threads, generators),
    *(tasks, recursion, allocations, masks, native_pools),
)
FORKING = (forks, execs)
# CPython itself hangs or crashes if it forks, or starts a thread, while one is made or destroyed.
ALONE = (subinterpreters,)
# A child that is forked while another thread runs can deadlock in gcc's ASan, and TSan checks
# nothing in it. TSan also holds a thread's signal back, and gives it to whichever handler is there
# by then.
ALONE_IF_SANITIZED = (*FORKING, handlers)
ALL = (*FOR_ANY_THREAD, *FORKING, *ALONE, native_masks, handlers, shutdowns)
