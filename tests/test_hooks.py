"""What the sampler patches in the interpreter: no more than it must, and only while it runs."""

import sys

import pytest
from helpers import script

# `patched()` names each type slot and built-in that leads into the sampler's code.
PATCHED = """
    import asyncio, ctypes, _asyncio, _ctypes, faulthandler, subprocess, sys, types

    get_slot = ctypes.pythonapi.PyType_GetSlot
    get_slot.argtypes, get_slot.restype = [ctypes.py_object, ctypes.c_int], ctypes.c_void_p
    SLOTS = {"call": 50, "dealloc": 52, "hash": 59, "init": 60}
    class OwnTask(asyncio.Task): pass
    TYPES = (types.BuiltinFunctionType, types.CodeType, _ctypes.CFuncPtr, asyncio.Task, OwnTask,
             float, tuple, list, dict)

    def patched():
        rows = [row.split()[0].split("-") for row in open("/proc/self/maps") if "/_native." in row]
        ours = lambda address: any(int(a, 16) <= (address or 0) < int(b, 16) for a, b in rows)
        slots = {f"{each.__name__}.{name}" for each in TYPES for name, number in SLOTS.items()
                 if ours(get_slot(each, number))}
        last_field = types.BuiltinFunctionType.__basicsize__ - 8  # vectorcall
        built_ins = {name for module in list(sys.modules.values())
                     for name, value in list(getattr(module, "__dict__", {}).items())
                     if type(value) is types.BuiltinFunctionType
                     and not str(value.__module__).startswith("scaleprof")
                     and ours(ctypes.c_void_p.from_address(id(value) + last_field).value)}
        return slots, built_ins
"""

SLOTS = {"CFuncPtr.call"}
if sys.version_info < (3, 12):
    SLOTS |= {"code.dealloc"}
if sys.version_info >= (3, 14):
    SLOTS |= {"Task.init", "OwnTask.init"}


def test_only_the_slots_that_nothing_can_replace_are_patched(profile_source):
    source = """
        slots, built_ins = patched()
        print(sorted(slots), "fork" in built_ins, "_set_running_loop" in built_ins)
    """
    assert profile_source(script(PATCHED, source)).stdout == f"{sorted(SLOTS)} True False\n"


def test_a_wrapped_built_in_is_the_same_to_the_program(run_in_folder, profile_source):
    source = """
        import _signal, _thread, os, sys
        print(os.execve in os.supports_fd)  # that set is older than the sampler
        for function in (os.fork, os.execve, compile, _thread.start_new_thread, _signal.signal):
            print(function.__text_signature__, function.__qualname__, function.__self__)
        print(eval(compile("1 + 1", mode="eval", filename="x")))
        print(eval(compile.__call__(*["2"], **{"filename": "x", "mode": "eval"})))
        def deepest(depth=0):
            try: _signal.pthread_sigmask(0, ()); return deepest(depth + 1)
            except RecursionError: return depth
        print(deepest())
    """
    assert profile_source(source).stdout == run_in_folder(sys.executable, "script.py").stdout != ""


def test_a_call_that_the_interpreter_has_specialized_is_still_wrapped(profile_source):
    """Only the wrapper of `compile` can tell the launcher this text."""
    run = profile_source("""
        def build(text, name): return compile(text, name, "exec")
        for _ in range(500): build("pass", "<string>")
        import time
        exec(build("while time.thread_time() < 0.4: sum(range(1000))  # made", "made.py"))
    """)
    assert any("# made" in (row["source"] or "") for row in run.profile["lines"])


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs code watchers")
def test_code_at_a_reused_address_in_a_subinterpreter_keeps_its_own_name(profile_source):
    run = profile_source('''
        try: import _interpreters
        except ImportError: import _xxsubinterpreters as _interpreters
        interpreter = _interpreters.create()
        _interpreters.run_string(interpreter, """if True:
            import gc, time
            for n in range(10, 22):
                names = {"time": time}
                exec(f"def made_{n}(end):\\\\n while time.thread_time() < end: pass", names)
                names[f"made_{n}"](time.thread_time() + 0.05)
                names.clear(); gc.collect()
        """)
        _interpreters.destroy(interpreter)
    ''')
    functions = {frame["function"] for frame in run.profile["frames"]}
    assert functions >= {f"made_{n}" for n in range(10, 22)}


@pytest.mark.parametrize("memory", [False, True])
def test_each_block_of_the_api_leaves_the_interpreter_as_it_was(
    run_in_folder, write_script, memory
):
    source = f"""
        import scaleprof, weakref
        async def main():
            references = weakref.getweakrefcount(asyncio.current_task())
            for _ in range(2):
                with scaleprof.profile(memory={memory}):
                    slots, built_ins = patched()
                    assert slots >= {SLOTS} and {{"fork", "compile"}} <= built_ins
                    pile = [[n * 0.5] for n in range(100_000)]  # turns the free lists off
                    class Later(_ctypes.CFuncPtr): _flags_ = 1
                assert get_slot(Later, SLOTS["call"]) == foreign_call
                print(patched(), weakref.getweakrefcount(asyncio.current_task()) - references)
        foreign_call = get_slot(_ctypes.CFuncPtr, SLOTS["call"])
        asyncio.run(main())
    """
    write_script(script(PATCHED, source))
    run = run_in_folder(sys.executable, "script.py")
    assert (run.stderr, run.stdout) == ("", "(set(), set()) 0\n" * 2)
