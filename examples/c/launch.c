/* Runs a kernel from the manifest that `warploom compile` wrote. It needs only NVIDIA's driver.
 *
 *     launch gemm.sm_90a.json a=a.bin b=b.bin c=c.bin
 *
 * Each file holds the raw bytes of an argument's buffer. One that the kernel writes is saved at the
 * end, and need not exist at the start. An argument without a file starts as zeros. If an assert
 * fails or a queue overflows, nothing is saved and the exit status is 1. */
#include <cuda.h>
#include <unistd.h>

#include "json.h"
#include "logs.h"

#define MOST_FILE_BYTES (64 << 20) /* of the manifest, and of the cubin */
#define MOST_PARAMETERS 1024
#define MOST_DIMENSIONS 5
#define CHECK(call) check(call, #call)

typedef struct {
  CUdeviceptr address;
  size_t bytes;
  int written;
  const char *file;
} Buffer;

/* All that the launches refer to. */
typedef struct {
  CUdevice device;
  CUmodule module;
  Buffer *buffers;
  CUtensorMap *maps;
  size_t buffer_count, map_count;
} Call;

static void check(CUresult status, const char *call) {
  const char *text = NULL;
  if (status == CUDA_SUCCESS) return;
  cuGetErrorString(status, &text);
  FAIL("%.*s failed: %s (%d)", (int)strcspn(call, "("), call, text ? text : "unknown", (int)status);
}

/* A file's bytes and a final zero. The caller frees them. */
static char *read_file(const char *path, size_t most, size_t *size) {
  FILE *file = fopen(path, "rb");
  if (!file) FAIL("cannot read %s: %s", path, strerror(errno));
  char *data = must_have(calloc(most + 2, 1));
  *size = fread(data, 1, most + 1, file);
  if (ferror(file)) FAIL("cannot read %s: %s", path, strerror(errno));
  if (*size > most) FAIL("%s has more than %zu bytes", path, most);
  fclose(file);
  return data;
}

/* The first `length` bytes of `start`, and then `end`. The caller frees it. */
static char *joined(const char *start, size_t length, const char *end) {
  return strcat(memcpy(must_have(calloc(length + strlen(end) + 1, 1)), start, length), end);
}

static void write_file(const char *path, const void *data, size_t size) {
  char *draft = joined(path, strlen(path), ".part");
  FILE *file = fopen(draft, "wb");
  if (!file || fwrite(data, 1, size, file) != size || fclose(file) || rename(draft, path)) {
    int cause = errno;
    remove(draft);
    FAIL("cannot write %s: %s", path, strerror(cause));
  }
  free(draft);
}

static void load_binary(Call *call, const Json *manifest, const char *manifest_path) {
  const char *slash = strrchr(manifest_path, '/'), *name = json_get(manifest, "binary", '"')->text;
  char *path = joined(manifest_path, slash ? slash + 1 - manifest_path : 0, name);
  size_t size;
  char *image = read_file(path, MOST_FILE_BYTES, &size);
  CHECK(cuModuleLoadData(&call->module, image));
  free(image);
  free(path);
}

/* Gives the file of NAME=FILE to the buffer that holds the argument NAME. */
static void assign_file(Call *call, const Json *arguments, const char *word) {
  for (const Json *each = arguments->items; each < arguments->items + arguments->count; each++) {
    const char *name = json_get(each, "name", '"')->text;
    size_t length = strlen(name);
    if (!json_find(each, "buffer") || strncmp(word, name, length) || word[length] != '=') continue;
    Buffer *buffer = &call->buffers[json_number(each, "buffer", call->buffer_count)];
    if (buffer->file) FAIL("%s: its buffer already has the file %s", word, buffer->file);
    buffer->file = word + length + 1;
    return;
  }
  FAIL("%s is not NAME=FILE, with the name of a tensor", word);
}

static void make_buffer(Buffer *buffer, const Json *entry) {
  size_t size = buffer->bytes = json_number(entry, "bytes", 1ull << 48);
  buffer->written = json_flag(entry, "written");
  if (!size) return;
  CHECK(cuMemAlloc(&buffer->address, size));
  if (!buffer->file || (buffer->written && access(buffer->file, F_OK))) {
    int is_argument = json_get(entry, "arguments", '[')->count > 0;
    if (is_argument || json_flag(entry, "zeroed"))
      CHECK(cuMemsetD8Async(buffer->address, 0, size, NULL));
    return;
  }
  char *data = read_file(buffer->file, size, &size);
  if (size != buffer->bytes) FAIL("%s has %zu bytes, not %zu", buffer->file, size, buffer->bytes);
  CHECK(cuMemcpyHtoD(buffer->address, data, size));
  free(data);
}

/* A copy on the host. The caller frees it. */
static void *download(const Buffer *buffer) {
  void *data = must_have(malloc(buffer->bytes + 1));
  if (buffer->bytes) CHECK(cuMemcpyDtoH(data, buffer->address, buffer->bytes));
  return data;
}

static void save_buffer(const Buffer *buffer) {
  void *data = download(buffer);
  write_file(buffer->file, data, buffer->bytes);
  free(data);
}

/* Whether the kernel reported an error. */
static int read_log(const Call *call, const Json *log) {
  const Buffer *buffer = &call->buffers[json_number(log, "buffer", call->buffer_count)];
  int64_t *words = download(buffer);
  int failed = write_log(log, words, buffer->bytes / sizeof *words);
  free(words);
  return failed;
}

static CUdeviceptr address_of(const Call *call, const Json *place) {
  const Buffer *buffer = &call->buffers[json_number(place, "buffer", call->buffer_count)];
  return buffer->address + json_number(place, "offset", buffer->bytes + 1);
}

/* A signed number for each dimension of a tensor but its channels and its images. */
static void read_spatial(const Json *im2col, const char *key, size_t rank, int *numbers) {
  const Json *list = json_get(im2col, key, '[');
  if (rank < 3 || list->count + 2 != rank) FAIL("\"%s\" needs two numbers fewer than sizes", key);
  for (size_t i = 0; i < list->count; i++) {
    Json item = list->items[i];
    int negative = item.kind == 'w' && *item.text == '-';
    item.text += negative;
    numbers[i] = (negative ? -1 : 1) * (int)json_whole(&item, 1 << 16);
  }
}

static void encode_map(const Call *call, const Json *entry, CUtensorMap *map) {
  static const CUtensorMapDataType types[] = {
      [1] = CU_TENSOR_MAP_DATA_TYPE_UINT8, [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
      [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32, [8] = CU_TENSOR_MAP_DATA_TYPE_UINT64};
  static const CUtensorMapSwizzle swizzles[] = {
      [0] = CU_TENSOR_MAP_SWIZZLE_NONE, [32] = CU_TENSOR_MAP_SWIZZLE_32B,
      [64] = CU_TENSOR_MAP_SWIZZLE_64B, [128] = CU_TENSOR_MAP_SWIZZLE_128B};
  const Json *sizes = json_get(entry, "sizes", '['), *box = json_get(entry, "box", '[');
  const Json *strides = json_get(entry, "stride_bytes", '[');
  size_t rank = sizes->count;
  const Json *im2col = json_find(entry, "im2col");
  if (rank > MOST_DIMENSIONS || box->count != (im2col ? 2 : rank) || strides->count + 1 != rank)
    FAIL("a tensor map needs 1 to 5 sizes, a box of as many, and one stride fewer");

  cuuint64_t size[MOST_DIMENSIONS], stride[MOST_DIMENSIONS] = {0};
  cuuint32_t edge[MOST_DIMENSIONS], step[MOST_DIMENSIONS] = {1, 1, 1, 1, 1};
  for (size_t i = 0; i < rank; i++) {
    size[i] = json_whole(&sizes->items[i], UINT64_MAX);
    if (i < box->count) edge[i] = json_whole(&box->items[i], UINT32_MAX);
    if (i) stride[i - 1] = json_whole(&strides->items[i - 1], UINT64_MAX);
  }
  CUtensorMapDataType type = types[json_number(entry, "element_bytes", 9)];
  if (json_find(entry, "float32") && json_flag(entry, "float32"))
    type = CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  void *address = (void *)address_of(call, entry);
  CUtensorMapSwizzle swizzle = swizzles[json_number(entry, "swizzle_bytes", 129)];
  if (!im2col) {
    CHECK(cuTensorMapEncodeTiled(map, type, rank, address, size, stride, edge, step,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    return;
  }
  int lower[MOST_DIMENSIONS], upper[MOST_DIMENSIONS];
  read_spatial(im2col, "lower", rank, lower);
  read_spatial(im2col, "upper", rank, upper);
  read_spatial(im2col, "strides", rank, (int *)step + 1);
  CHECK(cuTensorMapEncodeIm2col(map, type, rank, address, size, stride, lower, upper, edge[0],
                                edge[1], step, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

/* Where the driver finds a parameter's bytes: in a tensor map, or in `cell`. */
static void *parameter(const Call *call, const Json *entry, uint64_t *cell) {
  if (json_find(entry, "tensor_map"))
    return &call->maps[json_number(entry, "tensor_map", call->map_count)];
  if (json_find(entry, "buffer")) {
    *cell = address_of(call, entry);
    return cell;
  }
  const char *hex = json_get(entry, "hex", '"')->text;
  size_t digits = strspn(hex, "0123456789abcdef");
  if (hex[digits] || !digits || digits % 2 || digits > 2 * sizeof *cell)
    FAIL("\"hex\" must be 1 to 8 bytes, not \"%s\"", hex);
  for (size_t i = 0; i < digits / 2; i++) sscanf(hex + 2 * i, "%2hhx", (unsigned char *)cell + i);
  return cell;
}

/* How many blocks of a launch the GPU holds at once, in whole clusters. */
static unsigned resident_blocks(const Call *call, CUfunction function, CUlaunchConfig config,
                                unsigned cluster) {
  int multiprocessors, count;
  CHECK(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                             call->device));
  if (cluster == 1) {
    CHECK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&count, function, config.blockDimX,
                                                      config.sharedMemBytes));
    return count * multiprocessors;
  }
  config.gridDimX = cluster * multiprocessors;
  config.numAttrs = 1;
  config.attrs = &(CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                      .value.clusterDim = {cluster, 1, 1}};
  CHECK(cuOccupancyMaxActiveClusters(&count, function, &config));
  return count * cluster;
}

/* The fewest clusters that take no more rounds than all that fit, unless many would be left out. */
static unsigned levelled(unsigned tiles, unsigned clusters) {
  if (!clusters || tiles <= clusters) return clusters;
  unsigned rounds = (tiles + clusters - 1) / clusters, enough = (tiles + rounds - 1) / rounds;
  return 8 * enough >= 7 * clusters ? enough : clusters;
}

static void launch(const Call *call, const Json *entry, CUstream stream) {
  CUlaunchConfig config = {
      .gridDimX = json_number(entry, "blocks", 1u << 31), .gridDimY = 1, .gridDimZ = 1,
      .blockDimX = json_number(entry, "threads", 1025), .blockDimY = 1, .blockDimZ = 1,
      .sharedMemBytes = json_number(entry, "shared_bytes", 1u << 31), .hStream = stream};
  CUfunction function;
  CHECK(cuModuleGetFunction(&function, call->module, json_get(entry, "entry", '"')->text));
  CHECK(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                           config.sharedMemBytes));
  if (json_flag(entry, "persistent")) {
    unsigned cluster = json_number(entry, "cluster", 17);
    unsigned resident = resident_blocks(call, function, config, cluster);
    if (json_find(entry, "levelled") && json_flag(entry, "levelled"))
      resident = levelled(config.gridDimX / cluster, resident / cluster) * cluster;
    if (resident < config.gridDimX) config.gridDimX = resident;
  }

  /* The kernel declares its own cluster size, so the launch needs no attribute for that. */
  CUlaunchAttribute attributes[2];
  config.attrs = attributes;
  if (json_flag(entry, "early"))
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value.programmaticStreamSerializationAllowed = 1};
  if (json_flag(entry, "cooperative"))
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};

  const Json *given = json_get(entry, "parameters", '[');
  if (given->count > MOST_PARAMETERS) FAIL("a launch has over %d parameters", MOST_PARAMETERS);
  uint64_t cells[MOST_PARAMETERS] = {0};
  void *places[MOST_PARAMETERS];
  for (size_t i = 0; i < given->count; i++)
    places[i] = parameter(call, &given->items[i], &cells[i]);
  CHECK(cuLaunchKernelEx(&config, function, places, NULL));
}

int main(int count, char **words) {
  if (count < 2) {
    fprintf(stderr, "usage: launch MANIFEST.json [NAME=FILE]...\n");
    return 2;
  }
  size_t size;
  char *text = read_file(words[1], MOST_FILE_BYTES, &size);
  Json manifest = json_parse(text, words[1]);
  free(text);
  uint64_t version = json_number(&manifest, "version", UINT64_MAX);
  if (version != 1 && version != 2) FAIL("%s is not of version 1 or 2", words[1]);
  const Json *arguments = json_get(&manifest, "arguments", '[');
  const Json *buffers = json_get(&manifest, "buffers", '[');
  const Json *maps = json_get(&manifest, "tensor_maps", '[');
  const Json *launches = json_get(&manifest, "launches", '[');
  const Json *logs = json_get(&manifest, "logs", '[');

  Call call = {.buffer_count = buffers->count, .map_count = maps->count};
  call.buffers = must_have(calloc(buffers->count + 1, sizeof(Buffer)));
  call.maps = must_have(aligned_alloc(sizeof *call.maps, (maps->count + 1) * sizeof *call.maps));
  for (int i = 2; i < count; i++) assign_file(&call, arguments, words[i]);

  CUcontext context;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&call.device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, call.device));
  CHECK(cuCtxPushCurrent(context));
  load_binary(&call, &manifest, words[1]);
  for (size_t i = 0; i < buffers->count; i++) make_buffer(&call.buffers[i], &buffers->items[i]);
  for (size_t i = 0; i < maps->count; i++) encode_map(&call, &maps->items[i], &call.maps[i]);

  for (size_t i = 0; i < launches->count; i++) launch(&call, &launches->items[i], NULL);
  CHECK(cuStreamSynchronize(NULL));
  int failed = 0;
  for (size_t i = 0; i < logs->count; i++) failed |= read_log(&call, &logs->items[i]);

  for (Buffer *buffer = call.buffers; buffer < call.buffers + buffers->count; buffer++) {
    if (buffer->written && buffer->file && !failed) save_buffer(buffer);
    if (buffer->address) CHECK(cuMemFree(buffer->address));
  }
  CHECK(cuCtxPopCurrent(&context));
  return failed;
}
