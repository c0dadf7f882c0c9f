/* A workload for the original examiner's binary interface. It launches `additional_info`'s count
 * of nanoseconds of spinning in a stream of its own, through the driver.
 *
 * `data_size` picks a misdeed: see `enum Misdeed`. */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum Misdeed { NONE, FAILS_THIRD_TIME, CRASHES, HANGS, SETS_THE_DEVICE, FAILS_TO_INITIALIZE };

typedef struct {
  int block_dim[3], grid_dim[3];
  uint64_t data_size;
  char *additional_info;
  int cuda_device, stream_priority;
  uint64_t sm_mask;
} InitializationParameters;

typedef struct {
  const char *kernel_name;
  int thread_count, block_count, shared_memory;
  double cuda_launch_times[3];
  uint64_t *block_times;
  uint32_t *block_smids;
} KernelTimes;

typedef struct {
  int kernel_count;
  KernelTimes *kernel_info;
  uint64_t resulting_data_size;
  void *resulting_data;
} TimingInformation;

typedef struct {
  enum Misdeed misdeed;
  int iterations;
  uint64_t nanoseconds, (*records)[3];
  CUfunction function;
  CUstream stream;
  KernelTimes times;
} State;

typedef struct {
  State *(*initialize)(InitializationParameters *);
  int (*copy_in)(State *), (*execute)(State *), (*copy_out)(State *, TimingInformation *);
  void (*cleanup)(State *);
  const char *(*get_name)(void);
} Functions;

_Static_assert(sizeof(InitializationParameters) == 56 && sizeof(KernelTimes) == 64, "sizes");
_Static_assert(sizeof(TimingInformation) == 32 && sizeof(Functions) == 48, "sizes");

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC_RAW, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static State *initialize(InitializationParameters *given) {
  static char cubin[1 << 20];
  State *state = calloc(1, sizeof *state);
  printf("plugin: %d,%d,%d threads, info %s, priority %d, mask %lx\n", given->block_dim[0],
         given->block_dim[1], given->block_dim[2], given->additional_info, given->stream_priority,
         given->sm_mask);
  fflush(stdout);
  state->misdeed = given->data_size;
  given->data_size = 4242;
  state->nanoseconds = strtoull(given->additional_info, NULL, 10);
  int blocks = given->grid_dim[0];
  state->times = (KernelTimes){"plugin's spin", given->block_dim[0], blocks, 0, {0},
                               calloc(blocks, 16), calloc(blocks, 4)};
  CUcontext primary;
  if (state->misdeed == SETS_THE_DEVICE) {
    cuDevicePrimaryCtxRetain(&primary, given->cuda_device);
    cuCtxPopCurrent(&(CUcontext){0});
    cuCtxPushCurrent(primary);
  }
  FILE *file = fopen(CUBIN, "rb");
  CUmodule module;
  int failed = !fread(cubin, 1, sizeof cubin, file) || cuModuleLoadData(&module, cubin) ||
               cuModuleGetFunction(&state->function, module, "spin") ||
               cuMemAllocHost((void **)&state->records, 24 * blocks) ||
               cuStreamCreateWithPriority(&state->stream, CU_STREAM_NON_BLOCKING, 0);
  fclose(file);
  return failed || state->misdeed == FAILS_TO_INITIALIZE ? NULL : state;
}

static int execute(State *state) {
  if (++state->iterations == 3) {
    if (state->misdeed == FAILS_THIRD_TIME) return 0;
    if (state->misdeed == CRASHES) abort();
    if (state->misdeed == HANGS) sleep(60);
  }
  uint64_t unused = 0;
  void *parameters[] = {&state->records, &state->nanoseconds, &unused, &unused, &unused};
  KernelTimes *times = &state->times;
  CUlaunchConfig config = {times->block_count, 1, 1, times->thread_count, 1, 1, 0, state->stream};
  times->cuda_launch_times[0] = now();
  if (cuLaunchKernelEx(&config, state->function, parameters, NULL)) return 0;
  times->cuda_launch_times[1] = now();
  return !cuStreamSynchronize(state->stream);
}

static int copy_out(State *state, TimingInformation *timing) {
  for (int block = 0; block < state->times.block_count; block++) {
    state->times.block_times[2 * block] = state->records[block][0];
    state->times.block_times[2 * block + 1] = state->records[block][1];
    state->times.block_smids[block] = state->records[block][2];
  }
  *timing = (TimingInformation){1, &state->times};
  return 1;
}

static void cleanup(State *state) { puts("plugin: cleaned up"); fflush(stdout); }
static const char *get_name(void) { return "A plugin in C"; }

int RegisterFunctions(Functions *functions) {
  *functions = (Functions){initialize, NULL, execute, copy_out, cleanup, get_name};
  return 1;
}
