/* A stand-in for libnvidia-ml.so.1.
 *
 * Its GPUs follow the file that STANDIN_NVML_LOG names, to which any process may append lines of
 * "monotonic-seconds gpu setting value". __init__.py lists the settings. For one calling thread.
 * Built with -DOLD_DRIVER, it lacks the symbols that older drivers lack.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    VERSION_MISMATCH = 25,
};
enum { MAX_GPUS = 8, MAX_CHANGES = 1 << 14, MAX_PIDS = 16 };

#define TOTAL_BYTES (16ULL << 30)
#define RESERVED_BYTES (256ULL << 20)
#define MEMORY_V2 0x02000028u
#define IDLE_W 50.0
#define W_PER_PCT 2.0
#define ENERGY_STEP_S 0.02

typedef struct {
    double time_s, utilization;
} Change;

typedef struct {
    double window_s, sliding, memory_bytes, error, hung;
    double no_utilization, no_memory, no_power, no_energy, no_processes;
    Change changes[MAX_CHANGES];
    unsigned change_count, pids[MAX_PIDS], pid_count;
} Gpu;

typedef struct {
    unsigned gpu, memory;
} Utilization;

typedef struct {
    unsigned long long total, free, used;
} Memory;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} MemoryV2;

typedef struct {
    unsigned pid;
    unsigned long long used_memory;
    unsigned gpu_instance, compute_instance;
} Process;

static Gpu gpus[MAX_GPUS];
static unsigned gpu_count;
static double init_error;
static FILE *log_file;

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void apply(double time_s, Gpu *gpu, const char *setting, double value) {
#define SETTING(name, target) \
    if (!strcmp(setting, name)) target = value
    SETTING("init_error", init_error);
    SETTING("window_s", gpu->window_s);
    SETTING("sliding", gpu->sliding);
    SETTING("memory_bytes", gpu->memory_bytes);
    SETTING("error", gpu->error);
    SETTING("hung", gpu->hung);
    SETTING("no_utilization", gpu->no_utilization);
    SETTING("no_memory", gpu->no_memory);
    SETTING("no_power", gpu->no_power);
    SETTING("no_energy", gpu->no_energy);
    SETTING("no_processes", gpu->no_processes);
    if (!strcmp(setting, "utilization") && gpu->change_count < MAX_CHANGES)
        gpu->changes[gpu->change_count++] = (Change){time_s, value};
    if (!strcmp(setting, "held_by") && gpu->pid_count < MAX_PIDS)
        gpu->pids[gpu->pid_count++] = value;
}

static void catch_up(void) {
    char line[128], setting[32];
    double time_s, value;
    unsigned index;
    clearerr(log_file);
    while (fgets(line, sizeof line, log_file)) {
        if (sscanf(line, "%lf %u %31s %lf", &time_s, &index, setting, &value) != 4) abort();
        if (index >= MAX_GPUS) abort();
        if (index >= gpu_count) gpu_count = index + 1;
        apply(time_s, &gpus[index], setting, value);
    }
}

static int status_of(const Gpu *gpu, const double *unsupported) {
    for (catch_up(); gpu->hung; catch_up()) usleep(50000);
    return gpu->error ? gpu->error : unsupported && *unsupported ? NOT_SUPPORTED : SUCCESS;
}

#define REQUIRE(gpu, unsupported)                 \
    do {                                          \
        int status = status_of(gpu, unsupported); \
        if (status != SUCCESS) return status;     \
    } while (0)

/* The integral of utilization over a time, in percent-seconds. */
static double integral(const Gpu *gpu, double from_s, double until_s) {
    double sum = 0;
    for (unsigned i = gpu->change_count; i-- > 0 && until_s > from_s;) {
        double start_s = fmax(gpu->changes[i].time_s, from_s);
        if (start_s < until_s) {
            sum += gpu->changes[i].utilization * (until_s - start_s);
            until_s = start_s;
        }
    }
    return sum;
}

int nvmlInitWithFlags(unsigned flags) {
    const char *path = getenv("STANDIN_NVML_LOG");
    (void)flags;
    if (!log_file && !(path && (log_file = fopen(path, "re")))) return DRIVER_NOT_LOADED;
    catch_up();
    return init_error;
}

int nvmlShutdown(void) { return SUCCESS; }

const char *nvmlErrorString(int status) {
    (void)status;
    return "Stand-in error";
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    if (index >= gpu_count) return INVALID_ARGUMENT;
    REQUIRE(&gpus[index], NULL);
    *gpu = &gpus[index];
    return SUCCESS;
}

int nvmlDeviceGetName(Gpu *gpu, char *name, unsigned size) {
    REQUIRE(gpu, NULL);
    snprintf(name, size, "Stand-in GPU");
    return SUCCESS;
}

int nvmlDeviceGetUUID(Gpu *gpu, char *uuid, unsigned size) {
    REQUIRE(gpu, NULL);
    snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012d", (int)(gpu - gpus));
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, Utilization *rates) {
    REQUIRE(gpu, &gpu->no_utilization);
    double until_s = gpu->sliding ? now_s() : floor(now_s() / gpu->window_s) * gpu->window_s;
    rates->gpu = lround(integral(gpu, until_s - gpu->window_s, until_s) / gpu->window_s);
    rates->memory = rates->gpu / 3;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
    REQUIRE(gpu, &gpu->no_memory);
    unsigned long long used = gpu->memory_bytes + RESERVED_BYTES;
    *memory = (Memory){TOTAL_BYTES, TOTAL_BYTES - used, used};
    return SUCCESS;
}

int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *milliwatts) {
    REQUIRE(gpu, &gpu->no_power);
    double utilization = gpu->change_count ? gpu->changes[gpu->change_count - 1].utilization : 0;
    *milliwatts = 1000 * (IDLE_W + W_PER_PCT * utilization);
    return SUCCESS;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, MemoryV2 *memory) {
    REQUIRE(gpu, &gpu->no_memory);
    if (memory->version != MEMORY_V2) return VERSION_MISMATCH;
    unsigned long long used = gpu->memory_bytes, unused = TOTAL_BYTES - RESERVED_BYTES - used;
    *memory = (MemoryV2){MEMORY_V2, TOTAL_BYTES, RESERVED_BYTES, unused, used};
    return SUCCESS;
}

int nvmlDeviceGetTotalEnergyConsumption(Gpu *gpu, unsigned long long *millijoules) {
    REQUIRE(gpu, &gpu->no_energy);
    double until_s = floor(now_s() / ENERGY_STEP_S) * ENERGY_STEP_S;
    *millijoules = 1000 * (IDLE_W * until_s + W_PER_PCT * integral(gpu, 0, until_s));
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *processes) {
    REQUIRE(gpu, &gpu->no_processes);
    unsigned capacity = processes ? *count : 0;
    *count = gpu->pid_count;
    if (capacity < gpu->pid_count) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < gpu->pid_count; i++)
        processes[i] = (Process){gpu->pids[i], ~0ULL, ~0u, ~0u};
    return SUCCESS;
}
#endif
