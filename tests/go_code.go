// A library in Go, whose runtime takes SIGURG to preempt goroutines. It is also the module `go_code`.
package main

/*
#include <time.h>
static void call(void *function) { ((void (*)(void))function)(); }
static long cpu_ms(void) {
	struct timespec now;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}
*/
import "C"

import (
	"os/exec"
	"runtime"
	"sync/atomic"
	"unsafe"
)

func sum(count int) (total int) {
	for i := 0; i < count; i++ {
		total += i * i % 7
	}
	return
}

// Burn tells whether the heap, which holds the goroutine's stack, stayed whole.
//
//export Burn
func Burn(milliseconds C.int) C.int {
	blocks := make([][]byte, 256)
	for i := range blocks {
		blocks[i] = make([]byte, 2048)
	}
	expected, isWhole := sum(1000000), true
	for end := C.cpu_ms() + C.long(milliseconds); C.cpu_ms() < end; {
		isWhole = sum(1000000) == expected && isWhole
	}
	for _, block := range blocks {
		for _, each := range block {
			isWhole = isWhole && each == 0
		}
	}
	if isWhole {
		return 1
	}
	return 0
}

// Collect ends only if the calling thread, which makes no calls, is preempted each time.
//
//export Collect
func Collect(times C.int) {
	var isDone int32
	go func() {
		for i := 0; i < int(times); i++ {
			runtime.GC()
		}
		atomic.StoreInt32(&isDone, 1)
	}()
	for atomic.LoadInt32(&isDone) == 0 {
	}
}

//export CallOnGoroutine
func CallOnGoroutine(function unsafe.Pointer) {
	done := make(chan bool)
	go func() {
		C.call(function)
		done <- true
	}()
	<-done
}

//export RunProgram
func RunProgram() C.int {
	return C.int(exec.Command("sh", "-c", "exit 7").Run().(*exec.ExitError).ExitCode())
}

func main() {}
