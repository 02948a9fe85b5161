"""The wait for a thread of the sampler to leave the kernel's count, before a fork."""

import subprocess
from pathlib import Path

NATIVE = Path(__file__).parents[1] / "src/native"

# Another thread stands in for what the kernel still has of the joined one.
PROGRAM = """
#include <stdio.h>

#include "basics.h"
#include "own_threads.h"
#include "spool.h"

Spool *spool = &(Spool){0};
static _Atomic pid_t lingering;

static void *end_at_once(void *unused) { return unused; }

static void *linger(void *milliseconds)
{
    lingering = own_tid();
    usleep(1000 * (uintptr_t)milliseconds);
    return NULL;
}

static void join_beside(uintptr_t milliseconds)
{
    pthread_t joined, other;
    lingering = 0;
    pthread_create(&other, NULL, linger, (void *)milliseconds);
    while (!lingering)
        usleep(1000);
    pid_t tid = lingering;
    own_thread_start(&joined, end_at_once);
    own_thread_join(joined, &tid);
    printf("%s, %s\\n", read_clock(thread_clock(tid, CPU_EXACT)) < 0 ? "gone" : "there",
           spool->troubles == TROUBLE_LINGERING_THREAD ? "reported" : "quiet");
}

int main(void)
{
    join_beside(300);
    join_beside(1000000);
}
"""


def test_a_slow_end_is_awaited_and_one_that_never_comes_is_reported(tmp_path):
    options = "-D_GNU_SOURCE", "-pthread", "-iquote", NATIVE, "-o", tmp_path / "join"
    command = ["cc", *options, NATIVE / "own_threads.c", "-xc", "-"]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    said = subprocess.check_output([tmp_path / "join"], text=True, timeout=60)
    assert said == "gone, quiet\nthere, reported\n"
