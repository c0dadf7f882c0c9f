// The kinds of call that drawn kernels lack: to the system, through a pointer, and to itself.
#include <cassert>
#include <cstdio>

__device__ __noinline__ int paths(int n) { return n < 2 ? n : paths(n - 1) + paths(n - 2); }
__device__ int next(int x) { return x + 1; }
__device__ int week(int x) { return x * 7; }
__device__ int (*steps[2])(int) = {next, week};

extern "C" __global__ void calls(int* data) {
    assert(data[threadIdx.x]);
    if (data[0]) printf("%d\n", paths(data[threadIdx.x]));
    data[1] = steps[data[threadIdx.x] & 1](data[2]);
}
