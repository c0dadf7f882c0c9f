// The kernels of barriers.py with cooperative groups' grid barrier. THREADS, RESIDENT and UNROLL
// come from the command line. Only a cooperative launch starts them, so no block waits for ever.
#include <cooperative_groups.h>

// The bounds let as many blocks be resident as any kernel of this width can have.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#define FOR_EACH(i, n) \
  for (int i = blockIdx.x * THREADS + threadIdx.x; i < n; i += gridDim.x * THREADS)

KERNEL relay(const float *x, float *rows, long long size, long long rounds, long long fmas,
             float one) {
  const int n = size, phases = rounds, steps = fmas / UNROLL;
  for (int phase = 0; phase < phases; phase++) {
    if (phase) cooperative_groups::this_grid().sync();
    const float *from = phase ? rows + (phase + 1) % 2 * n : x;
    FOR_EACH(i, n) {
      float value = from[n - 1 - i];
#pragma unroll 1
      for (int step = 0; step < steps; step++) {
#pragma unroll
        for (int again = 0; again < UNROLL; again++) value = value * one + one;
      }
      rows[phase % 2 * n + i] = value;
    }
  }
}

KERNEL stamp(int *stamps, long long size, long long rounds) {
  const int n = size, phases = rounds;
  for (int phase = 0; phase < phases; phase++) {
    if (phase) cooperative_groups::this_grid().sync();
    FOR_EACH(i, n) stamps[phase % 2 ? n - 1 - i : i] = phase + i;
  }
}
