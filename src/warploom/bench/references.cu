// CUDA C++ references for the benchmark. One source gives both the naive and the vectorised peer:
// a thread moves WIDTH elements with each access, which is either 1 or 16 bytes' worth.
//
//     nvcc -cubin -DELEMENT=bfloat16 -DWIDTH=8 references.cu
//
// Sizes along the last axis are multiples of WIDTH, and blocks have THREADS threads.

#ifdef __HIP__
#include <hip/hip_runtime.h>
// A wave of 64 lanes works as two warps.
#define __shfl_xor_sync(mask, x, distance) __shfl_xor(x, distance, WARP)
#define __shfl_up_sync(mask, x, distance) __shfl_up(x, distance, WARP)
#endif

constexpr int THREADS = 256, WARP = 32;

struct float32 {
    float value;
    __device__ float get() const { return value; }
    __device__ void set(float x) { value = x; }
};

#ifdef __HIP__
template <class Narrow> struct Converted {
    Narrow value;
    __device__ float get() const { return value; }
    __device__ void set(float x) { value = Narrow(x); }
};
#define float16 Converted<_Float16>
#define bfloat16 Converted<__bf16>
#else
struct float16 {
    unsigned short bits;
    __device__ float get() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
    __device__ void set(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};

struct bfloat16 {
    unsigned short bits;
    __device__ float get() const { return __uint_as_float(unsigned(bits) << 16); }
    __device__ void set(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};
#endif

struct alignas(sizeof(ELEMENT) * WIDTH) Vector {
    ELEMENT at[WIDTH];
};

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define EACH(i) _Pragma("unroll") for (int i = 0; i < WIDTH; ++i)

using Input = const Vector *__restrict__;
using Output = Vector *__restrict__;

__device__ long thread_number() { return long(blockIdx.x) * THREADS + threadIdx.x; }

// The combination of one value from each thread of the block, for all of them.
template <class Combine> __device__ float across_block(float x, Combine combine) {
    __shared__ float parts[THREADS / WARP];
    for (int distance = WARP / 2; distance; distance /= 2)
        x = combine(x, __shfl_xor_sync(~0u, x, distance));
    __syncthreads();
    if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = x;
    __syncthreads();
    x = parts[0];
    for (int warp = 1; warp < THREADS / WARP; ++warp) x = combine(x, parts[warp]);
    return x;
}

// The combination of a term for each element of a row of n vectors.
template <class Term, class Combine>
__device__ float along_row(Input row, long n, float start, Term term, Combine combine) {
    for (long j = threadIdx.x; j < n; j += THREADS) {
        Vector part = row[j];
        EACH(i) start = combine(start, term(part.at[i].get()));
    }
    return across_block(start, combine);
}

struct Itself {
    __device__ float operator()(float x) const { return x; }
};
struct Add {
    __device__ float operator()(float x, float y) const { return x + y; }
};

KERNEL vecadd(Input a, Input b, Output c, long n) {
    if (long j = thread_number(); j < n) {
        Vector x = a[j], y = b[j];
        EACH(i) x.at[i].set(x.at[i].get() + y.at[i].get());
        c[j] = x;
    }
}

KERNEL fused_gelu(Input a, Input b, Output c, long n) {
    if (long j = thread_number(); j < n) {
        Vector x = a[j], y = b[j];
        EACH(i) {
            float sum = x.at[i].get() + y.at[i].get();
            x.at[i].set(0.5f * sum * (1 + erff(sum * 0.70710678f)));
        }
        c[j] = x;
    }
}

// A block for each row, which it reads three times.
KERNEL softmax(Input x, Output y, long n) {
    x += blockIdx.x * n, y += blockIdx.x * n;
    float top = along_row(x, n, -INFINITY, Itself(), [](float p, float q) { return fmaxf(p, q); });
    auto weight = [top](float value) { return __expf(value - top); };
    float scale = 1 / along_row(x, n, 0, weight, Add());
    for (long j = threadIdx.x; j < n; j += THREADS) {
        Vector part = x[j];
        EACH(i) part.at[i].set(weight(part.at[i].get()) * scale);
        y[j] = part;
    }
}

KERNEL layernorm(Input x, Input weight, Input bias, Output y, long n, float epsilon) {
    x += blockIdx.x * n, y += blockIdx.x * n;
    float mean = along_row(x, n, 0, Itself(), Add()) / (n * WIDTH);
    auto square = [mean](float value) { return (value - mean) * (value - mean); };
    float scale = rsqrtf(along_row(x, n, 0, square, Add()) / (n * WIDTH) + epsilon);
    for (long j = threadIdx.x; j < n; j += THREADS) {
        Vector part = x[j], w = weight[j], b = bias[j];
        EACH(i) part.at[i].set((part.at[i].get() - mean) * scale * w.at[i].get() + b.at[i].get());
        y[j] = part;
    }
}

// The scan takes two launches: each block totals its chunk, then scans it after those before it.
KERNEL scan_totals(Input x, float *totals, long n, long chunk) {
    long first = blockIdx.x * chunk;
    float total = along_row(x + first, min(chunk, n - first), 0, Itself(), Add());
    if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

KERNEL scan_chunks(Input x, const float *totals, Output y, long n, long chunk) {
    __shared__ float warp_totals[THREADS / WARP];
    float carried = 0;
    for (int block = threadIdx.x; block < blockIdx.x; block += THREADS) carried += totals[block];
    carried = across_block(carried, Add());
    for (long first = blockIdx.x * chunk; first < (blockIdx.x + 1) * chunk; first += THREADS) {
        long j = first + threadIdx.x;
        Vector part = j < n ? x[j] : Vector{};
        float own = 0;
        EACH(i) own += part.at[i].get();
        float running = own;
        for (int distance = 1; distance < WARP; distance *= 2) {
            float below = __shfl_up_sync(~0u, running, distance);
            if (threadIdx.x % WARP >= distance) running += below;
        }
        __syncthreads();
        if (threadIdx.x % WARP == WARP - 1) warp_totals[threadIdx.x / WARP] = running;
        __syncthreads();
        running += carried - own;
        for (int warp = 0; warp < THREADS / WARP; ++warp) {
            if (warp < threadIdx.x / WARP) running += warp_totals[warp];
            carried += warp_totals[warp];
        }
        EACH(i) part.at[i].set(running += part.at[i].get());
        if (j < n) y[j] = part;
    }
}

// A thread computes WIDTH x WIDTH of the result, straight from global memory. All three sizes
// count vectors.
KERNEL gemm(Input a, Input b, Output c, long m, long n, long k) {
    long row = thread_number() / n * WIDTH, column = thread_number() % n;
    if (row >= m * WIDTH) return;
    float sums[WIDTH][WIDTH] = {};
    for (long step = 0; step < k; ++step) {
        Vector left[WIDTH];
        EACH(i) left[i] = a[(row + i) * k + step];
        EACH(depth) {
            Vector right = b[(step * WIDTH + depth) * n + column];
            EACH(i) EACH(j) sums[i][j] += left[i].at[depth].get() * right.at[j].get();
        }
    }
    EACH(i) {
        Vector result;
        EACH(j) result.at[j].set(sums[i][j]);
        c[(row + i) * n + column] = result;
    }
}
