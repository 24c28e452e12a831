// Stands in for CUDA's driver, its runtime and cuBLAS. Kernels are logged, and never run.
//
// Device memory is address space that can't be touched, so the host crashes on it as it would on
// a GPU's. Time is a counter that each launch advances. Calls that aren't here do nothing.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// What `control.py` sets.
int mock_is_logging, mock_byte_read;
double mock_our_cost = 1, mock_other_cost = 2, mock_cost_per_program;

typedef struct {
    int capability, processors, shared_kib, memory_gib;
    const char *name;
} Card;

static const Card CARDS[] = {
    {75, 40, 64, 16, "T4"},     {80, 108, 163, 80, "A100"},   {86, 82, 99, 24, "RTX 3090"},
    {89, 58, 99, 24, "L4"},     {90, 132, 227, 80, "H100"},   {100, 148, 227, 180, "B200"},
    {120, 170, 99, 32, "RTX 5090"},
};
enum { MOST_DEVICES = 8, MOST_CAPTURING = 16, LOG_BYTES = 1 << 22 };

typedef struct {
    unsigned long long id;
    size_t nodes;
    double cost;
} Graph;
typedef struct {
    Graph *capture;
} Stream;
typedef struct {
    Graph *capture;
    double time;
} Event;
typedef struct {
    int device;
    char *name;
} Function;
typedef struct Allocation {
    char *start;
    size_t size;
    int device;
    struct Allocation *next;
} Allocation;

static const Card *devices[MOST_DEVICES];
static int device_count;
static __thread int current;
static __thread Stream *pushed_stream, *blas_stream;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Allocation *allocations;
static size_t used[MOST_DEVICES], log_length;
static Stream *capturing[MOST_CAPTURING];
static double now;
static char log_text[LOG_BYTES];

static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)
#define EACH(item, array) for (__auto_type item = array; item < array + sizeof array / sizeof *array; item++)

// MOCK_GPUS lists each device's compute capability, as in "90,90,75".
__attribute__((constructor)) static void install_cards(void) {
    for (char *rest = getenv("MOCK_GPUS"); rest && *rest && device_count < MOST_DEVICES;) {
        long capability = strtol(rest + (*rest == ','), &rest, 10);
        EACH(card, CARDS) if (card->capability == capability) devices[device_count++] = card;
    }
}

// The log

static void note(const char *kind, const char *name, void *stream, long programs) {
    LOCKED;
    if (mock_is_logging && log_length + 512 < LOG_BYTES)
        log_length += sprintf(log_text + log_length, "%s\t%.400s\t%d\t%lu\t%ld\n", kind, name,
                              current, (unsigned long)stream, programs);
}

const char *mock_take_log(void) {
    log_text[log_length] = 0;
    log_length = 0;
    return log_text;
}

// Devices

static int attribute(int which, int device) {
    const Card *card = devices[device];
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card->capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return card->capability % 10;
    case cudaDevAttrMultiProcessorCount: return card->processors;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card->shared_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return (card->shared_kib + 1) << 10;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 1 << 16;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 2000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 4096;
    case cudaDevAttrL2CacheSize: return 48 << 20;
    default: return 0;
    }
}

static size_t capacity(int device) { return (size_t)devices[device]->memory_gib << 30; }

int cudaGetDeviceProperties(struct cudaDeviceProp *found, int device) {
    *found = (struct cudaDeviceProp){
        .major = attribute(cudaDevAttrComputeCapabilityMajor, device),
        .minor = attribute(cudaDevAttrComputeCapabilityMinor, device),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount, device),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock, device),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
        .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock, device),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor, device),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock, device),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device),
        .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor, device),
        .warpSize = attribute(cudaDevAttrWarpSize, device),
        .l2CacheSize = attribute(cudaDevAttrL2CacheSize, device),
        .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth, device),
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 65535, 65535},
        .totalGlobalMem = capacity(device),
        .unifiedAddressing = 1,
    };
    sprintf(found->name, "Mock %s", devices[device]->name);
    return 0;
}

#define ANSWER(function, parameters, answer) int function parameters { answer; return 0; }
ANSWER(cudaGetDeviceCount, (int *count), *count = device_count)
ANSWER(cudaGetDevice, (int *device), *device = current)
ANSWER(cudaSetDevice, (int device), current = device)
ANSWER(cudaDeviceGetAttribute, (int *value, int which, int device), *value = attribute(which, device))
ANSWER(cudaDriverGetVersion, (int *version), *version = CUDA_VERSION)
ANSWER(cudaRuntimeGetVersion, (int *version), *version = CUDA_VERSION)
ANSWER(cudaDeviceGetStreamPriorityRange, (int *least, int *most), *least = 0; *most = -3)

// The driver's, with the prototypes of its header.
#define DRIVER(function, parameters, answer) CUresult function parameters { answer; return 0; }
DRIVER(cuDeviceGetCount, (int *count), *count = device_count)
DRIVER(cuDeviceGet, (CUdevice *device, int index), *device = index)
DRIVER(cuDeviceGetAttribute, (int *value, CUdevice_attribute which, CUdevice device), *value = attribute(which, device))
DRIVER(cuDriverGetVersion, (int *version), *version = CUDA_VERSION)
DRIVER(cuCtxGetDevice, (CUdevice *device), *device = current)
DRIVER(cuCtxGetCurrent, (CUcontext *context), *context = (CUcontext)&devices[current])
DRIVER(cuDevicePrimaryCtxGetState, (CUdevice device, unsigned *flags, int *active), *flags = 0; *active = 1)
DRIVER(cuGetErrorString, (CUresult error, const char **text), *text = "refused by the mock GPU")

const char *cudaGetErrorString(int error) { return "refused by the mock GPU"; }
const char *cudaGetErrorName(int error) { return "mockError"; }

static int do_nothing(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)do_nothing;
    if (status) *status = 0;
    return 0;
}

// Streams, events and graphs

static Graph *capture_of(Stream *stream) {
    return (uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD ? stream->capture : NULL;
}

static int any_capture(void) {
    EACH(slot, capturing) if (*slot) return 1;
    return 0;
}

static int join_capture(Stream *stream, Graph *graph) {
    LOCKED;
    if (!stream) return cudaErrorStreamCaptureImplicit;
    if (stream->capture) return stream->capture == graph ? 0 : cudaErrorStreamCaptureMerge;
    stream->capture = graph;
    EACH(slot, capturing) if (!*slot) return *slot = stream, 0;
    abort();
}

static int enqueue(const char *kind, const char *name, Stream *stream, long programs, double cost) {
    LOCKED;
    Graph *graph = capture_of(stream);
    if (!graph && any_capture()) return cudaErrorStreamCaptureImplicit;  // it escaped the capture
    if (graph) graph->nodes++;
    *(graph ? &graph->cost : &now) += cost;
    note(kind, name, stream, programs);
    return 0;
}

static int wait_on_host(const char *name, int forbidden) {
    note("wait", name, NULL, 0);
    return forbidden ? cudaErrorStreamCaptureUnsupported : 0;
}

ANSWER(cudaStreamCreate, (Stream **stream), *stream = calloc(1, sizeof(Stream)))
ANSWER(cudaStreamCreateWithFlags, (Stream **stream), cudaStreamCreate(stream))
ANSWER(cudaStreamCreateWithPriority, (Stream **stream), cudaStreamCreate(stream))
ANSWER(cudaEventCreate, (Event **event), *event = calloc(1, sizeof(Event)))
ANSWER(cudaEventCreateWithFlags, (Event **event), cudaEventCreate(event))
ANSWER(cudaEventRecord, (Event *event, Stream *stream), event->capture = capture_of(stream); event->time = now)
ANSWER(cudaEventRecordWithFlags, (Event *event, Stream *stream), cudaEventRecord(event, stream))
ANSWER(cudaEventElapsedTime, (float *ms, Event *start, Event *end), *ms = (end->time - start->time) / 1000)
ANSWER(cudaStreamIsCapturing, (Stream *stream, int *status), *status = !!capture_of(stream))
DRIVER(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status), *status = !!capture_of((Stream *)stream))
ANSWER(cudaGraphGetNodes, (Graph *graph, void *nodes, size_t *count), *count = nodes ? 0 : graph->nodes)
ANSWER(cudaGraphInstantiate, (Graph **executable, Graph *graph), *executable = graph)
ANSWER(cudaGraphInstantiateWithFlags, (Graph **executable, Graph *graph), *executable = graph)

int cudaStreamSynchronize(Stream *stream) { return wait_on_host("stream", !!capture_of(stream)); }
int cudaEventSynchronize(Event *event) { return wait_on_host("event", 0); }
int cudaDeviceSynchronize(void) { return wait_on_host("device", any_capture()); }

int cudaStreamWaitEvent(Stream *stream, Event *event) {
    return event->capture && event->capture->id ? join_capture(stream, event->capture) : 0;
}

int cudaStreamBeginCapture(Stream *stream) {
    static unsigned long long captures;
    Graph *graph = calloc(1, sizeof(Graph));
    graph->id = __atomic_add_fetch(&captures, 1, __ATOMIC_RELAXED);
    return join_capture(stream, graph);
}

int cudaStreamEndCapture(Stream *stream, Graph **found) {
    LOCKED;
    Graph *graph = *found = stream->capture;
    graph->id = 0;
    EACH(slot, capturing) if (*slot && (*slot)->capture == graph) (*slot)->capture = NULL, *slot = NULL;
    return 0;
}

int cudaStreamGetCaptureInfo(Stream *stream, int *status, unsigned long long *id, Graph **found,
                             void *dependencies, void *edges, size_t *count) {
    Graph *graph = capture_of(stream);
    *status = !!graph;
    if (graph && id) *id = graph->id;
    if (graph && found) *found = graph;
    if (count) *count = 0;
    return 0;
}

int cudaGraphLaunch(Graph *graph, Stream *stream) {
    return enqueue("graph", "graph", stream, graph->nodes, graph->cost);
}

// Memory

static Allocation **find(const void *pointer) {
    Allocation **link = &allocations;
    while (*link && (size_t)((char *)pointer - (*link)->start) > (*link)->size) link = &(*link)->next;
    return link;
}

int cudaMalloc(void **pointer, size_t size) {
    LOCKED;
    if (used[current] + size > capacity(current)) return cudaErrorMemoryAllocation;
    *pointer = mmap(NULL, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
    Allocation *made = malloc(sizeof(Allocation));
    *made = (Allocation){*pointer, size, current, allocations};
    allocations = made;
    used[current] += size;
    return 0;
}

int cudaFree(void *pointer) {
    LOCKED;
    Allocation **link = find(pointer), *freed = *link;
    if (!freed) return pointer ? cudaErrorInvalidValue : 0;
    *link = freed->next;
    used[freed->device] -= freed->size;
    munmap(freed->start, freed->size + 1);
    free(freed);
    return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *found, void *pointer) {
    LOCKED;
    Allocation *home = *find(pointer);
    memset(found, 0, sizeof *found);
    if (home) found->type = cudaMemoryTypeDevice, found->device = home->device, found->devicePointer = pointer;
    return 0;
}

// Launchers ask this of each tensor, and so refuse one that is on the CPU or on another GPU.
CUresult cuPointerGetAttribute(void *found, CUpointer_attribute which, CUdeviceptr pointer) {
    LOCKED;
    Allocation *home = *find((void *)pointer);
    *(CUdeviceptr *)found = pointer;
    return !pointer || (home && home->device == current) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, Stream *stream) {
    if (kind == cudaMemcpyDeviceToHost) memset(to, mock_byte_read, size);
    return enqueue("copy", "copy", stream, 0, mock_other_cost);
}

int cudaMemcpy(void *to, void *from, size_t size, int kind) {
    return cudaMemcpyAsync(to, from, size, kind, NULL) ?: cudaStreamSynchronize(NULL);
}

int cudaMemsetAsync(void *to, int value, size_t size, Stream *stream) {
    return enqueue("kernel", "memset", stream, 0, mock_other_cost);
}

ANSWER(cudaMemGetInfo, (size_t *unused, size_t *total), *total = capacity(current); *unused = *total - used[current])
ANSWER(cudaHostAlloc, (void **pointer, size_t size), *pointer = calloc(1, size + 1))

// Triton's kernels

DRIVER(cuModuleLoad, (CUmodule *module, const char *path), *module = malloc(1))
DRIVER(cuModuleLoadData, (CUmodule *module, const void *image), *module = malloc(1))
DRIVER(cuFuncGetAttribute, (int *value, CUfunction_attribute which, CUfunction function),
       *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)

CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *name) {
    Function *function = malloc(sizeof(Function));
    *function = (Function){current, strdup(name)};
    *found = (CUfunction)function;
    return 0;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    Function *function = (Function *)handle;
    long programs = (long)x * y * z;
    if (function->device != current) return CUDA_ERROR_INVALID_HANDLE;
    if (!programs || x > 0x7fffffff || y > 65535 || z > 65535 || threads_x * threads_y * threads_z > 1024 ||
        shared_bytes > (unsigned)attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, current))
        return CUDA_ERROR_INVALID_VALUE;
    int is_ours = strstr(function->name, "torch_tiles") || strstr(function->name, "_tem_");
    double cost = is_ours ? mock_our_cost + mock_cost_per_program * programs : mock_other_cost;
    return enqueue(is_ours ? "ours" : "kernel", function->name, (Stream *)stream, programs, cost);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
    return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                          c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}

// PyTorch's and cuBLAS's kernels

static int launch_other(const char *library, Stream *stream) {
    return enqueue("kernel", library, stream, 0, mock_other_cost);
}

int cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared, Stream *stream) {
    return launch_other("aten", stream);
}
int __cudaLaunchKernel() __attribute__((alias("cudaLaunchKernel")));
int cudaLaunchKernelExC(cudaLaunchConfig_t *config) { return launch_other("aten", (Stream *)config->stream); }
void *__cudaRegisterFatBinary(void) { return calloc(4, sizeof(void *)); }

ANSWER(__cudaPushCallConfiguration, (dim3 grid, dim3 block, size_t shared, Stream *stream), pushed_stream = stream)
ANSWER(__cudaPopCallConfiguration, (dim3 *grid, dim3 *block, size_t *shared, Stream **stream), *shared = 0; *stream = pushed_stream)
ANSWER(__cudaGetKernel, (void **kernel, void *function), *kernel = function)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int *blocks), *blocks = 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *blocks), *blocks = 2)

int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
    found->sharedSizeBytes = found->constSizeBytes = found->localSizeBytes = 0;
    found->maxThreadsPerBlock = 1024, found->numRegs = 32;
    found->ptxVersion = found->binaryVersion = devices[current]->capability;
    return 0;
}

ANSWER(cublasCreate_v2, (void **handle), *handle = malloc(1))
ANSWER(cublasLtCreate, (void **handle), *handle = malloc(1))
ANSWER(cublasSetStream_v2, (void *handle, Stream *stream), blas_stream = stream)

typedef void *Any;
ANSWER(cublasLtMatmulAlgoGetHeuristic,
       (Any handle, Any operation, Any a, Any b, Any c, Any d, Any preference, int wanted, Any results, int *count),
       *count = 1)

int cublasLtMatmul(Any handle, Any operation, Any alpha, Any a, Any a_layout, Any b, Any b_layout, Any beta,
                   Any c, Any c_layout, Any d, Any d_layout, Any algorithm, Any workspace, size_t size,
                   Stream *stream) {
    return launch_other("cublas", stream);
}

#define PRODUCT(function) int function(void) { return launch_other("cublas", blas_stream); }
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasDgemmStridedBatched)
