/* The runtime's stand-in for libcuda, with streams, green contexts and a GPU that takes time.
 *
 * A stock kernel's records are filled in at its launch, as if all blocks ran side by side, dealt
 * out over the SMs that its stream may use. Calls are appended to the file $STAND_IN_LOG. */
#include <cuda.h>
#include <time.h>
#include <unistd.h>

#undef cuCtxPushCurrent
#define cuCtxPushCurrent plain_push
#define cuLaunchKernelEx plain_launch
#define cuMemsetD8Async plain_fill
#define cuStreamSynchronize plain_synchronize
#define cuStreamWaitEvent plain_wait_event
#define cuEventRecord plain_record
#define cuDeviceGetAttribute plain_attribute
#include "../runtime/stand_in.c"
#undef cuCtxPushCurrent
#undef cuLaunchKernelEx
#undef cuMemsetD8Async
#undef cuStreamSynchronize
#undef cuStreamWaitEvent
#undef cuEventRecord
#undef cuDeviceGetAttribute

enum { SMS = 114, TPCS = SMS / 2 };
#define TIMER_AHEAD 1700000000000000000ull

struct CUgreenCtx_st { unsigned count, sms[SMS]; };
struct CUstream_st { CUgreenCtx green; uint64_t busy_until; int blocking; };
static struct CUstream_st null_stream;

static uint64_t timer(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_RAW, &now);
  return (now.tv_sec * 1000000000ull + now.tv_nsec + TIMER_AHEAD) / 32 * 32;
}

static uint64_t later(uint64_t a, uint64_t b) { return a > b ? a : b; }
static CUstream or_null(CUstream stream) { return stream ? stream : &null_stream; }

static void append(const char *line) {
  FILE *log = fopen(getenv("STAND_IN_LOG"), "a");
  fprintf(log, "%s\n", line);
  fclose(log);
}

__attribute__((constructor)) static void start(void) {
  if (getenv("STAND_IN_LOG")) on_call = append;
  if (getenv("STAND_IN_NO_GPU")) device_count = 0;
}

CUresult cuDeviceGetAttribute(int *answer, CUdevice_attribute attribute, CUdevice device) {
  if (attribute != CU_DEVICE_ATTRIBUTE_MPS_ENABLED) return plain_attribute(answer, attribute, device);
  *answer = 0;
  return done("MPS percentage %s", getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") ?: "unset");
}

/* Green contexts. A group's TPC hides in its padding, and the groups come in no useful order. */

static CUgreenCtx current_green(void) {
  CUcontext top = stack[depth - 1];
  return top == CONTEXT(0) || top == CONTEXT(1) ? NULL : (CUgreenCtx)top;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) { stack[depth++] = context; return CUDA_SUCCESS; }

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *resource, CUdevResourceType type) {
  REQUIRE(type == CU_DEV_RESOURCE_TYPE_SM, INVALID_VALUE);
  *resource = (CUdevResource){.type = type, .sm.smCount = SMS};
  return CUDA_SUCCESS;
}

CUresult cuDevSmResourceSplitByCount(CUdevResource *result, unsigned *count, const CUdevResource *input,
                                     CUdevResource *remaining, unsigned flags, unsigned least) {
  REQUIRE(flags == CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING && least == 2, INVALID_VALUE);
  REQUIRE(input->sm.smCount == SMS && *count >= TPCS, INVALID_VALUE);
  for (int i = 0; i < TPCS; i++)
    result[i] = (CUdevResource){input->type, {i * 7 % TPCS}, .sm.smCount = 2};
  *remaining = (CUdevResource){0};
  *count = TPCS;
  return CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *description, CUdevResource *groups, unsigned count) {
  CUgreenCtx green = calloc(1, sizeof *green);
  for (unsigned i = 0; i < count; i++) {
    REQUIRE(groups[i].type == CU_DEV_RESOURCE_TYPE_SM, INVALID_VALUE);
    for (int half = 0; half < 2; half++)
      green->sms[green->count++] = 2 * groups[i]._internal_padding[0] + half;
  }
  *description = (CUdevResourceDesc)green;
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc description, CUdevice device, unsigned flags) {
  REQUIRE(flags == CU_GREEN_CTX_DEFAULT_STREAM, INVALID_VALUE);
  *green = (CUgreenCtx)description;
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) { free(green); return CUDA_SUCCESS; }
CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx green) { *context = (CUcontext)green; return CUDA_SUCCESS; }

/* Streams. */

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  NEEDS_CONTEXT;
  *stream = calloc(1, sizeof **stream);
  **stream = (struct CUstream_st){current_green(), 0, flags != CU_STREAM_NON_BLOCKING};
  return done("stream priority=%d blocking=%d", priority, (*stream)->blocking);
}

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned flags, int priority) {
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
  *stream = calloc(1, sizeof **stream);
  (*stream)->green = green;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { free(stream); return CUDA_SUCCESS; }

CUresult cuStreamQuery(CUstream handle) {
  NEEDS_CONTEXT;
  CUstream stream = or_null(handle);
  uint64_t end = later(stream->busy_until, stream->blocking ? null_stream.busy_until : 0);
  return timer() < end ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  CUresult status;
  while ((status = cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY) usleep(100);
  return status;
}

CUresult cuCtxSynchronize(void) { return done("synchronize the device"); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  event->time = later(or_null(stream)->busy_until, TIMER_AHEAD) - TIMER_AHEAD;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  or_null(stream)->busy_until = later(or_null(stream)->busy_until, (uint64_t)event->time + TIMER_AHEAD);
  return CUDA_SUCCESS;
}

/* With $STAND_IN_RECORDS, a Warploom kernel runs too: that parameter points at its records. */
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction handle, void **parameters, void **extra) {
  NEEDS_CONTEXT;
  Function *function = (Function *)handle;
  CUstream stream = or_null(c->hStream);
  REQUIRE(c->sharedMemBytes <= function->shared_bytes && !extra, INVALID_VALUE);
  int spins = !strncmp(function->name, "spin", 4), traced = !!strstr(function->name, "vecadd");
  uint64_t (*records)[3] = *(void **)parameters[traced ? atoi(getenv("STAND_IN_RECORDS")) : 0];
  uint64_t start = later(timer(), stream->busy_until);
  stream->busy_until = start + (spins ? *(uint64_t *)parameters[1] : 32000);
  for (unsigned block = 0; block < c->gridDimX * c->gridDimY * c->gridDimZ; block++) {
    records[block][0] = start;
    records[block][1] = stream->busy_until;
    records[block][2] = stream->green ? stream->green->sms[block % stream->green->count] : block % SMS;
  }
  return CUDA_SUCCESS;
}

/* Memory. */

CUresult cuMemAllocHost(void **address, size_t bytes) {
  *address = (void *)allocate(bytes);
  return done("allocate %zu pinned", bytes);
}

CUresult cuMemFreeHost(void *address) { release((CUdeviceptr)address); return done("free pinned"); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  memcpy((void *)to, (void *)from, bytes);
  return done("copy %zu in a stream", bytes);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  memcpy((void *)to, (void *)from, bytes);
  return done("copy %zu", bytes);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  memset((void *)to, byte, bytes);
  return done("fill %zu in a stream", bytes);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char byte, size_t bytes) {
  memset((void *)to, byte, bytes);
  return done("fill %zu", bytes);
}
