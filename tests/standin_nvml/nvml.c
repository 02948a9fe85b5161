/* A stand-in for libnvidia-ml.so.1.
 *
 * Its GPUs follow the file that STANDIN_NVML_LOG names, to which any process may append lines of
 * "monotonic-seconds gpu setting value". __init__.py lists the settings.
 * Built with -DOLD_DRIVER, it lacks the symbols that older drivers lack. With -DEARLY_535, it has
 * the symbols and the longer process entry of the first libraries of driver 535.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    VERSION_MISMATCH = 25,
};
enum { MAX_GPUS = 8, MAX_CHANGES = 1 << 16, MAX_PIDS = 128, MAX_INSTANCES = 4 };
enum { COMPUTE, GRAPHICS, MPS_CLIENT };
enum { AT_LOAD = 1, AT_INIT, AT_DISCOVERY, AT_READING, AT_SHUTDOWN };
enum { SEGFAULT = 1, ABORT, EXIT, HANG, HANG_WITH_GIL, CHATTER, SCRIBBLE, LEAK, LEAK_FILES };
enum { POWER_INSTANT_FIELD = 186, UNSIGNED_INT_VALUE = 1 };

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
    double pid, memory_bytes, utilization, sampled_as, is_stale, instance, kind;
} Holder;

typedef struct {
    double mig_instances, unified_memory, temperature_c, delay_s;
    double window_s, sliding, memory_bytes, error, hung;
    double no_utilization, no_memory, no_power, no_energy, no_processes;
    double compute_instances, list_delay_s, garbled_name, has_c2c_link, counter_extra_w;
    double power_w, power_limit_w, power_window_s, no_instant_power, power_error, reading_error;
    Change changes[MAX_CHANGES];
    Holder holders[MAX_PIDS];
    unsigned change_count, holder_count;
} Gpu;

/* What a handle points to. */
typedef struct {
    Gpu *gpu;
    int instance; /* -1 for the whole GPU */
} Device;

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
#ifndef OLD_DRIVER
    unsigned gpu_instance, compute_instance;
#endif
#ifdef EARLY_535
    unsigned long long protected_memory;
#endif
} Process;

typedef struct {
    unsigned pid;
    unsigned long long time_us;
    unsigned sm, memory, encoder, decoder;
} ProcessSample;

typedef struct {
    unsigned field, scope;
    long long time_us, latency_us;
    int value_type, status;
    unsigned long long value;
} FieldValue;

static Gpu gpus[MAX_GPUS];
static Device devices[MAX_GPUS][1 + MAX_INSTANCES];
static unsigned gpu_count;
static double init_error, init_delay_s, hides_other_namespaces, opens_driver_file;
static double fault, fault_at, fault_once;
static FILE *log_file;

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void apply(double time_s, Gpu *gpu, const char *setting, double value) {
#define SETTING(name, target) \
    if (!strcmp(setting, name)) target = value
    SETTING("fault", fault);
    SETTING("fault_at", fault_at);
    SETTING("fault_once", fault_once);
    SETTING("init_error", init_error);
    SETTING("init_delay_s", init_delay_s);
    SETTING("hides_other_namespaces", hides_other_namespaces);
    SETTING("opens_driver_file", opens_driver_file);
    SETTING("compute_instances", gpu->compute_instances);
    SETTING("list_delay_s", gpu->list_delay_s);
    SETTING("garbled_name", gpu->garbled_name);
    SETTING("has_c2c_link", gpu->has_c2c_link);
    SETTING("counter_extra_w", gpu->counter_extra_w);
    SETTING("power_w", gpu->power_w);
    SETTING("power_limit_w", gpu->power_limit_w);
    SETTING("power_window_s", gpu->power_window_s);
    SETTING("no_instant_power", gpu->no_instant_power);
    SETTING("power_error", gpu->power_error);
    SETTING("reading_error", gpu->reading_error);
    SETTING("window_s", gpu->window_s);
    SETTING("sliding", gpu->sliding);
    SETTING("memory_bytes", gpu->memory_bytes);
    SETTING("error", gpu->error);
    SETTING("mig_instances", gpu->mig_instances);
    SETTING("unified_memory", gpu->unified_memory);
    SETTING("temperature_c", gpu->temperature_c);
    SETTING("delay_s", gpu->delay_s);
    SETTING("hung", gpu->hung);
    SETTING("no_utilization", gpu->no_utilization);
    SETTING("no_memory", gpu->no_memory);
    SETTING("no_power", gpu->no_power);
    SETTING("no_energy", gpu->no_energy);
    SETTING("no_processes", gpu->no_processes);
    if (!strcmp(setting, "utilization") && gpu->change_count < MAX_CHANGES)
        gpu->changes[gpu->change_count++] = (Change){time_s, value};
    if (!strcmp(setting, "held_by") && gpu->holder_count < MAX_PIDS)
        gpu->holders[gpu->holder_count++] = (Holder){.pid = value, .memory_bytes = -1};
    if (!strcmp(setting, "released_by"))
        for (unsigned i = gpu->holder_count; i-- > 0;)
            if (gpu->holders[i].pid == value) gpu->holders[i] = gpu->holders[--gpu->holder_count];
    if (!gpu->holder_count) return;
    Holder *holder = &gpu->holders[gpu->holder_count - 1];
    SETTING("process_memory_bytes", holder->memory_bytes);
    SETTING("process_utilization", holder->utilization);
    SETTING("process_sampled_as", holder->sampled_as);
    SETTING("process_is_stale", holder->is_stale);
    SETTING("process_instance", holder->instance);
    SETTING("process_kind", holder->kind);
}

static void catch_up(void) {
    char line[128], setting[32];
    double time_s, value;
    unsigned index;
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    clearerr(log_file);
    while (fgets(line, sizeof line, log_file)) {
        if (!strchr(line, '\n')) { /* it is still being written */
            fseek(log_file, -(long)strlen(line), SEEK_CUR);
            break;
        }
        if (sscanf(line, "%lf %u %31s %lf", &time_s, &index, setting, &value) != 4) abort();
        if (index >= MAX_GPUS) abort();
        if (index >= gpu_count) gpu_count = index + 1;
        apply(time_s, &gpus[index], setting, value);
    }
    pthread_mutex_unlock(&mutex);
}

static int status_of(const Gpu *gpu, const double *unsupported) {
    for (catch_up(); gpu->hung; catch_up()) usleep(50000);
    if (gpu->error || !unsupported) return gpu->error;
    return *unsupported ? NOT_SUPPORTED : gpu->reading_error;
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

static int open_beside_log(const char *suffix) {
    char path[4096];
    snprintf(path, sizeof path, "%s%s", getenv("STANDIN_NVML_LOG"), suffix);
    return open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

/* Commits the fault that is set for this point, and notes each time in a file. */
static void misbehave(int point) {
    if (point != fault_at || !fault) return;
    int faults = open_beside_log(".faults");
    int is_due = !fault_once || lseek(faults, 0, SEEK_END) == 0;
    if (is_due) dprintf(faults, "%d\n", getpid());
    close(faults);
    switch (is_due ? (int)fault : 0) {
    case SEGFAULT: *(volatile int *)NULL = 0; break;
    case ABORT: abort();
    case EXIT: exit(0);
    case HANG_WITH_GIL:
        ((int (*)(void))dlsym(RTLD_DEFAULT, "PyGILState_Ensure"))();
        /* fall through */
    case HANG:
        for (;;) pause();
    case CHATTER:
        for (int stream = 1; stream <= 2; stream++) dprintf(stream, "%100000s", "chatter");
        break;
    case SCRIBBLE:
        for (int stream = 0; stream < 5; stream++) dprintf(stream, "scribble");
        break;
    case LEAK:
        for (int block = 0; block < 300; block++) {
            char *volatile bytes = malloc(1 << 20);
            memset(bytes, 1, 1 << 20);
        }
        break;
    case LEAK_FILES:
        for (int file = 0; file < 600; file++) open("/dev/null", O_RDONLY);
    }
}

__attribute__((constructor)) static void on_load(void) {
    const char *path = getenv("STANDIN_NVML_LOG");
    if (!(path && (log_file = fopen(path, "re")))) return;
    int loads = open_beside_log(".loads");
    dprintf(loads, "%d\n", getpid());
    close(loads);
    catch_up();
    misbehave(AT_LOAD);
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    if (!log_file) return DRIVER_NOT_LOADED;
    catch_up();
    misbehave(AT_INIT);
    usleep(init_delay_s * 1e6);
    if (opens_driver_file) open_beside_log(".dev/nvidiactl");
    return init_error;
}

int nvmlShutdown(void) {
    misbehave(AT_SHUTDOWN);
    return SUCCESS;
}

const char *nvmlErrorString(int status) {
    (void)status;
    return "Stand-in error";
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    misbehave(AT_DISCOVERY);
    *count = gpu_count;
    return SUCCESS;
}

static Device *handle_of(Gpu *gpu, int instance) {
    Device *device = &devices[gpu - gpus][1 + instance];
    *device = (Device){gpu, instance};
    return device;
}

static int is_mig_parent(const Device *device) {
    return device->gpu->mig_instances && device->instance < 0;
}

static unsigned long long total_bytes(const Device *device) {
    if (device->gpu->unified_memory) return 0;
    return device->instance < 0 ? TOTAL_BYTES : TOTAL_BYTES / MAX_INSTANCES;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (index >= gpu_count) return INVALID_ARGUMENT;
    REQUIRE(&gpus[index], NULL);
    *device = handle_of(&gpus[index], -1);
    return SUCCESS;
}

int nvmlDeviceGetName(Device *device, char *name, unsigned size) {
    REQUIRE(device->gpu, NULL);
    snprintf(name, size, device->gpu->garbled_name ? "\xf8\x95\xa0\x81\x8e" : "Stand-in GPU");
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    REQUIRE(device->gpu, NULL);
    int index = device->gpu - gpus;
    if (device->instance < 0)
        snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012d", index);
    else
        snprintf(uuid, size, "MIG-00000000-0000-0000-%04d-%012d", device->instance, index);
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Device *device, Utilization *rates) {
    Gpu *gpu = device->gpu;
    REQUIRE(gpu, &gpu->no_utilization);
    if (gpu->mig_instances) return NOT_SUPPORTED;
    misbehave(AT_READING);
    if (gpu->delay_s) usleep(gpu->delay_s * 1e6);
    double until_s = gpu->sliding ? now_s() : floor(now_s() / gpu->window_s) * gpu->window_s;
    rates->gpu = lround(integral(gpu, until_s - gpu->window_s, until_s) / gpu->window_s);
    rates->memory = rates->gpu / 3;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    REQUIRE(device->gpu, &device->gpu->no_memory);
    if (is_mig_parent(device)) return NO_PERMISSION;
    unsigned long long used = device->gpu->memory_bytes + RESERVED_BYTES;
    *memory = (Memory){total_bytes(device), total_bytes(device) - used, used};
    return SUCCESS;
}

static int read_power(Gpu *gpu, double window_s, unsigned *milliwatts) {
    REQUIRE(gpu, &gpu->no_power);
    double utilization = gpu->change_count ? gpu->changes[gpu->change_count - 1].utilization : 0;
    if (window_s) utilization = integral(gpu, now_s() - window_s, now_s()) / window_s;
    *milliwatts = 1000 * (gpu->power_w ? gpu->power_w : IDLE_W + W_PER_PCT * utilization);
    return gpu->power_error;
}

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
    return read_power(device->gpu, device->gpu->power_window_s, milliwatts);
}

int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *milliwatts) {
    REQUIRE(device->gpu, NULL);
    *milliwatts = 1000 * device->gpu->power_limit_w;
    return *milliwatts ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *degrees) {
    REQUIRE(device->gpu, NULL);
    if (sensor != 0 || !device->gpu->temperature_c) return NOT_SUPPORTED;
    *degrees = device->gpu->temperature_c;
    return SUCCESS;
}

/* Makes a call slow, and notes its kind in a file that a test can count the calls from. */
static void hold_lock(const Gpu *gpu, int kind) {
    int calls = open_beside_log(".calls");
    dprintf(calls, "%d %f\n", kind, now_s());
    close(calls);
    usleep(gpu->list_delay_s * 1e6);
}

static int list_processes(Device *device, int kind, unsigned *count, Process *processes) {
    Gpu *gpu = device->gpu;
    if (gpu->list_delay_s) hold_lock(gpu, kind);
    REQUIRE(gpu, &gpu->no_processes);
    if (is_mig_parent(device)) return NO_PERMISSION;
    unsigned capacity = processes ? *count : 0;
    *count = 0;
    for (Holder *holder = gpu->holders; holder < gpu->holders + gpu->holder_count; holder++) {
        if (device->instance >= 0 && device->instance != holder->instance) continue;
        if (holder->kind != kind || (hides_other_namespaces && getpgid(holder->pid) < 0)) continue;
        unsigned long long bytes = (long long)holder->memory_bytes; /* all ones if not told */
        if (*count < capacity) processes[*count] = (Process){.pid = holder->pid, bytes};
        ++*count;
    }
    return *count > capacity ? INSUFFICIENT_SIZE : SUCCESS;
}

#ifdef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses(Device *device, unsigned *count, Process *processes) {
    return list_processes(device, COMPUTE, count, processes);
}
#else
int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    return list_processes(device, COMPUTE, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    return list_processes(device, GRAPHICS, count, processes);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(Device *device, unsigned *count,
                                               Process *processes) {
    return list_processes(device, MPS_CLIENT, count, processes);
}

/* Only the presence of these two matters. */
int nvmlDeviceGetConfComputeMemSizeInfo(void) { return NOT_SUPPORTED; }
#ifndef EARLY_535
int nvmlDeviceGetRunningProcessDetailList(void) { return NOT_SUPPORTED; }
#endif

int nvmlDeviceGetFieldValues(Device *device, int count, FieldValue *values) {
    Gpu *gpu = device->gpu;
    REQUIRE(gpu, NULL);
    for (FieldValue *entry = values; entry < values + count; entry++) {
        unsigned milliwatts = 0;
        int is_known = entry->field == POWER_INSTANT_FIELD && !gpu->no_instant_power;
        entry->status = is_known ? read_power(gpu, 0, &milliwatts) : NOT_SUPPORTED;
        entry->value_type = UNSIGNED_INT_VALUE;
        entry->value = milliwatts;
    }
    return SUCCESS;
}

int nvmlDeviceGetC2cModeInfoV(Device *device, unsigned *is_enabled) {
    REQUIRE(device->gpu, NULL);
    *is_enabled = device->gpu->has_c2c_link;
    return *is_enabled ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) {
    REQUIRE(device->gpu, NULL);
    *id = 1 + device->instance / (int)fmax(device->gpu->compute_instances, 1);
    return device->instance < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Device *device, MemoryV2 *memory) {
    REQUIRE(device->gpu, &device->gpu->no_memory);
    if (memory->version != MEMORY_V2) return VERSION_MISMATCH;
    if (is_mig_parent(device)) return NO_PERMISSION;
    unsigned long long total = total_bytes(device), used = device->gpu->memory_bytes;
    *memory = (MemoryV2){MEMORY_V2, total, RESERVED_BYTES, total - RESERVED_BYTES - used, used};
    return SUCCESS;
}

int nvmlDeviceGetTotalEnergyConsumption(Device *device, unsigned long long *millijoules) {
    Gpu *gpu = device->gpu;
    REQUIRE(gpu, &gpu->no_energy);
    double until_s = floor(now_s() / ENERGY_STEP_S) * ENERGY_STEP_S;
    double idle_w = IDLE_W + gpu->counter_extra_w;
    *millijoules = 1000 * (idle_w * until_s + W_PER_PCT * integral(gpu, 0, until_s));
    return SUCCESS;
}

/* Takes a sample once a window, and leaves idle processes out. */
int nvmlDeviceGetProcessUtilization(Device *device, ProcessSample *samples, unsigned *count,
                                    unsigned long long since_us) {
    Gpu *gpu = device->gpu;
    REQUIRE(gpu, &gpu->no_utilization);
    if (gpu->mig_instances) return NOT_SUPPORTED;
    if (!samples) {
        *count = MAX_PIDS;
        return INSUFFICIENT_SIZE;
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    unsigned long long time_us = now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
    time_us -= time_us % (unsigned long long)(gpu->window_s * 1e6);
    *count = 0;
    for (Holder *holder = gpu->holders; holder < gpu->holders + gpu->holder_count; holder++)
        if (holder->utilization && time_us > since_us)
            samples[(*count)++] = (ProcessSample){
                .pid = holder->sampled_as ? holder->sampled_as : holder->pid,
                .time_us = holder->is_stale ? time_us - 60000000 : time_us,
                .sm = holder->utilization,
            };
    return *count ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    REQUIRE(device->gpu, NULL);
    *current = *pending = device->gpu->mig_instances > 0;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    REQUIRE(device->gpu, NULL);
    *count = MAX_INSTANCES;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned index, Device **instance) {
    REQUIRE(device->gpu, NULL);
    if (index >= device->gpu->mig_instances) return NOT_FOUND;
    *instance = handle_of(device->gpu, index);
    return SUCCESS;
}
#endif
