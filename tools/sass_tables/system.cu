// What drawn kernels lack: calls to the system, through pointers and to themselves; blocks that
// wait for each other; jump tables; and arithmetic of mixed precision.
#include <cassert>
#include <cstdio>

__device__ __noinline__ int paths(int n) { return n < 2 ? n : paths(n - 1) + paths(n - 2); }
__device__ int next(int x) { return x + 1; }
__device__ int week(int x) { return x * 7; }
__device__ int (*steps[2])(int) = {next, week};
__device__ unsigned arrived, tickets;

extern "C" __global__ void calls(int* data) {
    assert(data[threadIdx.x]);
    if (data[0]) printf("%d\n", paths(data[threadIdx.x]));
    data[1] = steps[data[threadIdx.x] & 1](data[2]);
}

extern "C" __global__ void prints(const float* values, long long n) {
    printf("start\n");
    for (long long i = threadIdx.x; i < n; i += blockDim.x) {
        printf("%u: %lld is %f, at %p\n", blockIdx.x, i, values[i], values + i);
        if (values[i] < 0) __trap();
        if (values[i] > 9) __brkpt();
    }
}

extern "C" __global__ void allocates(int** out, int n) {
    free(out[threadIdx.x]);
    out[threadIdx.x] = (int*)malloc(n);
}

__device__ __forceinline__ void await_grid(unsigned* count, unsigned wanted, unsigned pause) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
        for (unsigned seen = 0; seen < wanted; __nanosleep(pause))
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(count));
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
    }
    __syncthreads();
}

extern "C" __global__ void phases(float* data, unsigned* counts, unsigned pause) {
    for (unsigned phase = 1; phase < pause; ++phase) {
        data[blockIdx.x] += data[blockIdx.x ^ phase];
        await_grid(&arrived, phase * gridDim.x, 64);
        await_grid(counts + blockIdx.y, phase * gridDim.x, pause);
    }
}

extern "C" __global__ void queue(unsigned long long* head, int* locks, float* out, unsigned n) {
    __shared__ unsigned long long item;
    while (true) {
        if (threadIdx.x == 0) item = atomicAdd(head, 1ull);
        __syncthreads();
        if (item >= n) break;
        while (atomicCAS(locks + item, 0, 1)) __nanosleep(20);
        out[atomicInc(&tickets, n)] = atomicAdd(locks, 1) + atomicSub(locks + 1, n);
        __threadfence();
        atomicExch(locks + item, 0);
        __syncthreads();
    }
}

#define JUMP(index) \
    asm volatile("{ ways: .branchtargets one, two, three; brx.idx %1, ways;" \
                 "one: ld.volatile.u32 %0, [%2]; two: st.volatile.u32 [%2+4], %0; three: }" \
                 : "+r"(x) : "r"(index), "l"(data))

extern "C" __global__ void jumps(unsigned* data, unsigned way) {
    unsigned x = threadIdx.x;
    JUMP(way);
    JUMP(data[x]);
    data[1] = x;
}

#if __CUDA_ARCH__ >= 1000
#define MIX(name, operands) \
    asm volatile("{ .reg .b16 low, high; mov.b32 {low, high}, %1; " name " %0, " operands ", %0; }" \
                 : "+f"(sum) : "r"(pair))
#define MIXES(type) \
    MIX("add.f32." type, "low"); MIX("add.f32." type, "high"); \
    MIX("sub.f32." type, "low"); MIX("sub.f32." type, "high"); \
    MIX("fma.rn.f32." type, "low, high"); MIX("fma.rn.f32." type, "high, low")

extern "C" __global__ void mixes(float* sums, const unsigned* pairs) {
    float sum = sums[threadIdx.x];
    unsigned pair = pairs[threadIdx.x];
    MIXES("f16");
    MIXES("bf16");
    sums[threadIdx.x] = sum;
}
#endif
