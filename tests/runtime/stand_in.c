/* A stand-in for libcuda. It is compiled against the real cuda.h, so its symbols, signatures,
 * structs and enums are the driver's. Device memory is host memory, and each call is logged. */
#include <cuda.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONTEXT(device) ((CUcontext)(0x7c0000000000 + (device)))
/* Two more contexts of device 0. The green one shares the primary one's modules. */
#define GREEN CONTEXT(0x10)
#define OTHER CONTEXT(0x20)
#define OTHER_STREAM ((CUstream)0x7e0000000020)
#define SHARED(context) ((context) == GREEN ? CONTEXT(0) : (context))
#define REQUIRE(condition, status) if (!(condition)) return CUDA_ERROR_##status
#define NOT_FORKED REQUIRE(!forked, NOT_INITIALIZED)
#define NEEDS_CONTEXT NOT_FORKED; REQUIRE(depth > 0, INVALID_CONTEXT)
#define UNSAFE_IN_CAPTURE \
  REQUIRE(!(capturing || capturing_elsewhere) || mode == CU_STREAM_CAPTURE_MODE_RELAXED, \
          STREAM_CAPTURE_UNSUPPORTED)

typedef struct { CUcontext context; char name[128]; int shared_bytes; } Function;
typedef struct { uint64_t address, sizes[5], strides[4]; uint32_t box[5], rank, width, swizzle, type; } Map;

/* What the tests set and read. */
int init_status, device_count = 2, major = 9, minor = 0, capturing, allocations, events;
int capturing_elsewhere;
int version = 13000, other_id = 100, launch_context;
char *last_ptx;
int green_multiprocessors, most_cooperative_blocks = 1 << 30;
double clock_ms;
void (*on_call)(const char *line);
int (*on_launch)(const char *name, unsigned grid, unsigned threads, unsigned shared_bytes,
                 void *stream, int device, void **parameters);

static __thread CUcontext stack[16];
static __thread int depth;
static __thread CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

int context_depth(void) { return depth; }
int capture_mode(void) { return mode; }

static CUresult done(const char *format, ...) {
  char line[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  if (on_call) on_call(line);
  return CUDA_SUCCESS;
}

/* The driver does not work in a process that was forked after it had started. */
static int forked;
static void after_fork(void) { forked = 1; }

CUresult cuInit(unsigned flags) {
  pthread_atfork(NULL, NULL, after_fork);
  return flags ? CUDA_ERROR_INVALID_VALUE : (CUresult)init_status;
}

CUresult cuDriverGetVersion(int *answer) { *answer = version; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { *count = device_count; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = 80ull << 30; return CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult status, const char **text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char **text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access" : NULL;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  snprintf(name, length, "Stand-in %d", device);
  return CUDA_SUCCESS;
}

/* Most answers differ from the device table's, and all differ from one another. */
CUresult cuDeviceGetAttribute(int *answer, CUdevice_attribute attribute, CUdevice device) {
#define ANSWER(name, value) case CU_DEVICE_ATTRIBUTE_##name: *answer = value; return CUDA_SUCCESS
  switch (attribute) {
    ANSWER(COMPUTE_CAPABILITY_MAJOR, major);
    ANSWER(COMPUTE_CAPABILITY_MINOR, minor);
    ANSWER(CLUSTER_LAUNCH, major >= 9);
    ANSWER(MULTIPROCESSOR_COUNT, 114);
    ANSWER(MAX_THREADS_PER_BLOCK, 1024);
    ANSWER(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
    ANSWER(MAX_BLOCKS_PER_MULTIPROCESSOR, 31);
    ANSWER(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536);
    ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448);
    ANSWER(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472);
    ANSWER(RESERVED_SHARED_MEMORY_PER_BLOCK, 512);
    ANSWER(MAX_GRID_DIM_X, 2147483647);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = CONTEXT(device);
  return done("retain %d", device);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = depth ? stack[depth - 1] : NULL;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  NEEDS_CONTEXT;
  *device = stack[depth - 1] == CONTEXT(1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
  *id = context == OTHER ? other_id : (uintptr_t)context & 0xff;
  return CUDA_SUCCESS;
}

static CUcontext owner(CUstream stream) {
  if (stream == OTHER_STREAM) return OTHER;
  return green_multiprocessors && (uintptr_t)stream > 2 ? GREEN : stack[depth - 1];
}

CUresult cuCtxPushCurrent(CUcontext context) {
  NOT_FORKED;
  REQUIRE(depth < 16 && (SHARED(context) == CONTEXT(0) || context == CONTEXT(1) || context == OTHER),
          INVALID_CONTEXT);
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  NEEDS_CONTEXT;
  *context = stack[--depth];
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other) {
  CUstreamCaptureMode old = mode;
  mode = *other;
  *other = old;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr address) {
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, INVALID_VALUE);
  *(int *)answer = 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  NEEDS_CONTEXT;
  UNSAFE_IN_CAPTURE;
  *module = (CUmodule)SHARED(stack[depth - 1]);
  if (memcmp(image, "\177ELF", 4)) {
    REQUIRE(strstr(image, ".version "), INVALID_IMAGE);
    free(last_ptx);
    last_ptx = strdup(image);
    return done("compile");
  }
  return done("load");
}

CUresult cuModuleGetFunction(CUfunction *handle, CUmodule module, const char *name) {
  NEEDS_CONTEXT;
  UNSAFE_IN_CAPTURE;
  Function *function = calloc(1, sizeof *function);
  function->context = (CUcontext)module;
  function->shared_bytes = 48 << 10;
  snprintf(function->name, sizeof function->name, "%s", name);
  *handle = (CUfunction)function;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
  ((Function *)function)->shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  NEEDS_CONTEXT;
  *blocks = 2;
  return done("occupancy threads=%d shared=%zu", threads, shared_bytes);
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction function, const CUlaunchConfig *c) {
  NEEDS_CONTEXT;
  REQUIRE(c->numAttrs == 1 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, INVALID_VALUE);
  unsigned size = c->attrs->value.clusterDim.x;
  REQUIRE(c->attrs->value.clusterDim.y * c->attrs->value.clusterDim.z == 1, INVALID_VALUE);
  REQUIRE(c->gridDimX && c->gridDimX % size == 0, INVALID_CLUSTER_SIZE);
  *clusters = 25;
  return done("occupancy threads=%u shared=%u cluster=%u", c->blockDimX, c->sharedMemBytes, size);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction handle, void **parameters, void **extra) {
  Function *function = (Function *)handle;
  NEEDS_CONTEXT;
  REQUIRE(function->context == SHARED(stack[depth - 1]), INVALID_HANDLE);
  REQUIRE(function->context == SHARED(owner(c->hStream)), INVALID_HANDLE);
  launch_context = (uintptr_t)owner(c->hStream) & 0xff;
  REQUIRE(c->gridDimX && c->gridDimY * c->gridDimZ * c->blockDimY * c->blockDimZ == 1, INVALID_VALUE);
  REQUIRE(c->sharedMemBytes <= function->shared_bytes && c->numAttrs <= 1 && !extra, INVALID_VALUE);
  if (c->numAttrs && c->attrs->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) {
    REQUIRE(c->attrs->value.cooperative == 1, INVALID_VALUE);
    REQUIRE(c->gridDimX <= most_cooperative_blocks, COOPERATIVE_LAUNCH_TOO_LARGE);
    done("cooperative");
  } else if (c->numAttrs) {
    REQUIRE(c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, INVALID_VALUE);
    REQUIRE(c->attrs->value.programmaticStreamSerializationAllowed == 1, INVALID_VALUE);
  }
  if (!on_launch) return CUDA_SUCCESS;
  int device = function->context == CONTEXT(1);
  return on_launch(function->name, c->gridDimX, c->blockDimX, c->sharedMemBytes, c->hStream, device,
                   parameters);
}

/* It refuses what cuda.h says the driver does. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const int widths[] = {
      [CU_TENSOR_MAP_DATA_TYPE_UINT8] = 1, [CU_TENSOR_MAP_DATA_TYPE_UINT16] = 2,
      [CU_TENSOR_MAP_DATA_TYPE_UINT32] = 4, [CU_TENSOR_MAP_DATA_TYPE_UINT64] = 8,
      [CU_TENSOR_MAP_DATA_TYPE_FLOAT32] = 4};
  static const int swizzles[] = {[CU_TENSOR_MAP_SWIZZLE_32B] = 32, [CU_TENSOR_MAP_SWIZZLE_64B] = 64,
                                 [CU_TENSOR_MAP_SWIZZLE_128B] = 128};
  NEEDS_CONTEXT;
  REQUIRE((uintptr_t)out % _Alignof(CUtensorMap) == 0 && (uintptr_t)address % 16 == 0, INVALID_VALUE);
  REQUIRE(0 < rank && rank <= 5 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, INVALID_VALUE);
  REQUIRE(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B, INVALID_VALUE);
  REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, INVALID_VALUE);
  Map map = {(uintptr_t)address, .rank = rank, .width = widths[type], .swizzle = swizzles[swizzle],
             .type = type};
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(sizes[i] && box[i] && box[i] <= 256 && steps[i] == 1, INVALID_VALUE);
    map.sizes[i] = sizes[i];
    map.box[i] = box[i];
    if (i == 0) continue;
    REQUIRE(strides[i - 1] && strides[i - 1] % 16 == 0 && !(strides[i - 1] >> 40), INVALID_VALUE);
    map.strides[i - 1] = strides[i - 1];
  }
  REQUIRE(box[0] * map.width % 16 == 0, INVALID_VALUE);
  REQUIRE(!map.swizzle || box[0] * map.width <= map.swizzle, INVALID_VALUE);
  memcpy(out, &map, sizeof map);
  return done("encode");
}

/* After the channels and the pixels, each side of the box is a dimension's corners and stride. */
CUresult cuTensorMapEncodeIm2col(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank,
                                 void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                 const int *lower, const int *upper, cuuint32_t channels,
                                 cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const cuuint32_t box[] = {channels, pixels, 1, 1, 1}, ones[] = {1, 1, 1, 1, 1};
  REQUIRE(3 <= rank && rank <= 5 && steps[0] == 1 && steps[rank - 1] == 1, INVALID_VALUE);
  CUresult status = cuTensorMapEncodeTiled(out, type, rank, address, sizes, strides, box, ones,
                                           interleave, swizzle, promotion, fill);
  for (unsigned i = 0; i + 2 < rank; i++)
    ((Map *)out)->box[2 + i] = (uint8_t)lower[i] << 16 | (uint8_t)upper[i] << 8 | steps[i + 1];
  return status;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
  NEEDS_CONTEXT;
  REQUIRE(((Map *)map)->rank && (uintptr_t)address % 16 == 0, INVALID_VALUE);
  ((Map *)map)->address = (uintptr_t)address;
  return done("replace");
}

static CUdeviceptr allocate(size_t bytes) {
  __atomic_add_fetch(&allocations, 1, __ATOMIC_RELAXED);
  return (CUdeviceptr)memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xAB, bytes);
}

static void release(CUdeviceptr address) {
  __atomic_sub_fetch(&allocations, 1, __ATOMIC_RELAXED);
  free((void *)address);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  NEEDS_CONTEXT;
  UNSAFE_IN_CAPTURE;
  REQUIRE(bytes, INVALID_VALUE);
  *address = allocate(bytes);
  return done("allocate %zu", bytes);
}

CUresult cuMemFree(CUdeviceptr address) {
  NEEDS_CONTEXT;
  release(address);
  return done("free");
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *given) {
  CUmemPoolProps plain;
  memset(&plain, 0, sizeof plain);
  plain.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  plain.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  plain.location.id = given->location.id;
  UNSAFE_IN_CAPTURE;
  REQUIRE(!memcmp(&plain, given, sizeof plain), INVALID_VALUE);
  *pool = (CUmemoryPool)CONTEXT(given->location.id);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  UNSAFE_IN_CAPTURE;
  REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, INVALID_VALUE);
  return done("pool keeps %#lx", *(cuuint64_t *)value);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream on) {
  NEEDS_CONTEXT;
  if (!capturing || on == CU_STREAM_PER_THREAD) UNSAFE_IN_CAPTURE;
  REQUIRE(bytes && pool == (CUmemoryPool)CONTEXT(stack[depth - 1] == CONTEXT(1)), INVALID_VALUE);
  *address = allocate(bytes);
  return done("allocate %zu on %lu", bytes, (uintptr_t)on);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream on) {
  NEEDS_CONTEXT;
  release(address);
  return done("free on %lu", (uintptr_t)on);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t bytes, CUstream on) {
  NEEDS_CONTEXT;
  memset((void *)address, byte, bytes);
  return done("fill %zu on %lu", bytes, (uintptr_t)on);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
  NEEDS_CONTEXT;
  memcpy((void *)to, from, bytes);
  return done("upload %zu", bytes);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
  NEEDS_CONTEXT;
  memcpy(to, (void *)from, bytes);
  return done("download %zu", bytes);
}

CUresult cuStreamSynchronize(CUstream stream) {
  NEEDS_CONTEXT;
  if (stream == CU_STREAM_PER_THREAD) UNSAFE_IN_CAPTURE;
  REQUIRE(!capturing || stream == CU_STREAM_PER_THREAD, STREAM_CAPTURE_UNSUPPORTED);
  return done("synchronize %lu", (uintptr_t)stream);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  NEEDS_CONTEXT;
  int captured = capturing && stream != CU_STREAM_PER_THREAD;
  *status = captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

/* A test tells captures apart by the number that it sets `capturing` to. */
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **after, size_t *count) {
  *id = capturing, *graph = (CUgraph)(uintptr_t)capturing;
  return cuStreamIsCapturing(stream, status);
}

static struct CUuserObject_st { void *data; CUhostFn destroy; CUgraph graph; } objects[256];
static int object_count;

CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned count,
                            unsigned flags) {
  REQUIRE(count == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, INVALID_VALUE);
  *object = &objects[object_count++ % 256];
  **object = (struct CUuserObject_st){data, destroy, NULL};
  return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  REQUIRE(graph && count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, INVALID_VALUE);
  object->graph = graph;
  return CUDA_SUCCESS;
}

/* A test calls this to end the graph of a capture. */
void end_graph(int capture) {
  for (CUuserObject object = objects; object < objects + 256; object++)
    if (object->graph == (CUgraph)(uintptr_t)capture) object->graph = NULL, object->destroy(object->data);
}

CUresult cuStreamGetId(CUstream stream, unsigned long long *id) {
  REQUIRE(!capturing, STREAM_CAPTURE_UNSUPPORTED);
  *id = (uintptr_t)stream + 1;
  return CUDA_SUCCESS;
}

/* Every stream but the default ones is a green context's, if a test gives those any SMs. */
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  NEEDS_CONTEXT;
  *context = owner(stream);
  return CUDA_SUCCESS;
}

#ifndef BEFORE_12_4
CUresult cuCtxGetDevResource(CUcontext context, CUdevResource *out, CUdevResourceType type) {
  UNSAFE_IN_CAPTURE;
  REQUIRE(context && type == CU_DEV_RESOURCE_TYPE_SM, INVALID_VALUE);
  *out = (CUdevResource){.type = type, .sm.smCount = context == GREEN ? green_multiprocessors : 114};
  return CUDA_SUCCESS;
}
#endif

struct CUevent_st { CUstream stream; double time; unsigned flags; CUcontext context; };

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  NEEDS_CONTEXT;
  REQUIRE(flags == CU_EVENT_DEFAULT || flags == CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
  *event = calloc(1, sizeof **event);
  (*event)->flags = flags;
  (*event)->context = stack[depth - 1];
  events++;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { events--; free(event); return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent event) { return done("wait for event"); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  NEEDS_CONTEXT;
  REQUIRE(event->context == owner(stream), INVALID_HANDLE);
  event->stream = stream;
  event->time = clock_ms;
  return done("record on %lu", (uintptr_t)stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  NEEDS_CONTEXT;
  return done("%lu waits for %lu", (uintptr_t)stream, (uintptr_t)event->stream);
}

/* cuda.h renames this one, and the driver keeps the old symbol, which every version has. */
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent stop) {
  REQUIRE(!start->flags && !stop->flags, INVALID_HANDLE);
  *milliseconds = stop->time - start->time;
  return CUDA_SUCCESS;
}
