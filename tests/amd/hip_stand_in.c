// A stand-in for libamdhip64, compiled against HIP's own header so that each prototype is checked.
// Device memory is host memory. A launch packs its arguments where `offsets` and `sizes` say, as
// HIP does from a kernel's metadata, and hands them to the test.
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int device_count = 2, device, allocations, events, modules, launch_status, capturing, waits;
int cooperative_launches;
int argument_count, offsets[64], sizes[64];
char chip[64] = "gfx942:sramecc+:xnack-";
float clock_ms;
void (*on_launch)(const char *name, const unsigned shape[7], void *stream, const char *arguments);
static hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

const char *hipGetErrorName(hipError_t status) {
    return status == hipErrorNoDevice ? "hipErrorNoDevice" : "hipErrorUnknown";
}
const char *hipGetErrorString(hipError_t status) {
    return status == hipErrorNoDevice ? "no device" : "something else";
}

hipError_t hipRuntimeGetVersion(int *version) { return *version = 60342134, hipSuccess; }
hipError_t hipGetDeviceCount(int *count) {
    return (*count = device_count) ? hipSuccess : hipErrorNoDevice;
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int index) {
    memset(properties, 0x55, sizeof *properties);
    sprintf(properties->name, "Stand-in %d", index);
    strcpy(properties->gcnArchName, chip);
    properties->totalGlobalMem = 192ul << 30;
    properties->multiProcessorCount = 38;
    return hipSuccess;
}
hipError_t hipGetDevice(int *index) { return *index = device, hipSuccess; }
hipError_t hipSetDevice(int index) { return device = index, hipSuccess; }
hipError_t hipPointerGetAttribute(void *data, hipPointer_attribute which, hipDeviceptr_t address) {
    if (which != HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL || !address) return hipErrorInvalidValue;
    return *(int *)data = 1, hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    const unsigned char *header = image;
    if (capturing && capture_mode != hipStreamCaptureModeRelaxed)
        return hipErrorStreamCaptureUnsupported;
    // A shared object, for the machine EM_AMDGPU.
    if (memcmp(image, "\177ELF", 4) || header[16] != 3 || header[18] != 224)
        return hipErrorInvalidImage;
    return modules++, *module = (hipModule_t)image, hipSuccess;
}
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    return *function = (hipFunction_t)strdup(name), module ? hipSuccess : hipErrorInvalidHandle;
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, hipFunction_t function,
                                                              int threads, size_t shared) {
    return *blocks = shared ? 0 : 512 / threads, hipSuccess;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void **parameters, void **extra) {
    char packed[1024] = {0};
    if (extra || launch_status) return extra ? hipErrorInvalidValue : launch_status;
    for (int i = 0; i < argument_count; ++i) memcpy(packed + offsets[i], parameters[i], sizes[i]);
    on_launch((char *)function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, packed);
    return hipSuccess;
}
hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned gx, unsigned gy,
                                            unsigned gz, unsigned bx, unsigned by, unsigned bz,
                                            unsigned shared, hipStream_t stream, void **parameters) {
    cooperative_launches++;
    return hipModuleLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, 0);
}

hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char byte, size_t size, hipStream_t stream) {
    return memset(to, byte, size), hipSuccess;
}
hipError_t hipMalloc(void **address, size_t size) {
    return allocations++, posix_memalign(address, 256, size) ? hipErrorOutOfMemory : hipSuccess;
}
hipError_t hipFree(void *address) { return allocations--, free(address), hipSuccess; }
hipError_t hipMallocAsync(void **address, size_t size, hipStream_t stream) {
    return hipMalloc(address, size);
}
hipError_t hipFreeAsync(void *address, hipStream_t stream) { return hipFree(address); }
#if HIP_VERSION_MAJOR >= 7
hipError_t hipMemcpyHtoD(hipDeviceptr_t to, const void *from, size_t size) {
#else
hipError_t hipMemcpyHtoD(hipDeviceptr_t to, void *from, size_t size) {
#endif
    return memcpy(to, from, size), hipSuccess;
}
hipError_t hipMemcpyDtoH(void *to, hipDeviceptr_t from, size_t size) {
    return memcpy(to, from, size), hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) { return hipSuccess; }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
    *status = capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    return hipSuccess;
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    hipStreamCaptureMode before = capture_mode;
    return capture_mode = *mode, *mode = before, hipSuccess;
}

struct ihipEvent_t {
    float time;
    unsigned flags;
    hipStream_t stream;
};
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return events++, (*event)->flags = flags, hipSuccess;
}
hipError_t hipEventDestroy(hipEvent_t event) { return events--, free(event), hipSuccess; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    return event->time = clock_ms, event->stream = stream, hipSuccess;
}
hipError_t hipEventSynchronize(hipEvent_t event) { return hipSuccess; }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    return waits += stream != event->stream && event->flags == hipEventDisableTiming, hipSuccess;
}
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
    if ((start->flags | stop->flags) & hipEventDisableTiming) return hipErrorInvalidHandle;
    return *milliseconds = stop->time - start->time, hipSuccess;
}
