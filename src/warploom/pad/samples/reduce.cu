// Edit anything: the assembly follows when you pause.
// Point at a line, or click a register to trace it.

__device__ float warp_sum(float value) {
    #pragma unroll 1
    for (int offset = 16; offset > 0; offset /= 2)
        value += __shfl_down_sync(~0u, value, offset);
    return value;
}

__global__ void squares(const float* x, float* total, int n) {
    int first = blockIdx.x * blockDim.x + threadIdx.x;
    int stride = gridDim.x * blockDim.x;

    const bool verbose = false;  // Grey: it has no code.
    if (verbose)
        printf("from %d by %d\n", first, stride);

    float sum = 0;
    #pragma unroll 1
    for (int i = first; i < n; i += stride)
        sum += x[i] * x[i];

    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0)
        atomicAdd(total, sum);
}
