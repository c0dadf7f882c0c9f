// Answers "threads registers shared barriers" lines with NVIDIA's own occupancy calculator.
// The chip's limits come as arguments, as a driver would report them.
#include <cstdio>
#include <cstdlib>
#include <cuda_occupancy.h>

int main(int, char **arguments) {
    auto next = [&] { return atoi(*++arguments); };
    cudaOccDeviceProp chip;
    chip.computeMajor = next();
    chip.computeMinor = next();
    chip.maxThreadsPerMultiprocessor = next();
    chip.sharedMemPerMultiprocessor = next();
    chip.sharedMemPerBlockOptin = next();
    chip.reservedSharedMemPerBlock = next();
    chip.maxThreadsPerBlock = 1024;
    chip.regsPerBlock = chip.regsPerMultiprocessor = 65536;
    chip.sharedMemPerBlock = 48 * 1024;
    chip.warpSize = 32;
    chip.numSms = 1;

    cudaOccDeviceState state;
    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = 1024;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    kernel.maxDynamicSharedSizeBytes = chip.sharedMemPerBlockOptin;

    int threads, shared, barriers;
    while (scanf("%d %d %d %d", &threads, &kernel.numRegs, &shared, &barriers) == 4) {
        kernel.numBlockBarriers = barriers;
        cudaOccResult answer;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&answer, &chip, &kernel, &state, threads, shared))
            return 1;
        printf("%d %u\n", answer.activeBlocksPerMultiprocessor, answer.limitingFactors);
    }
}
