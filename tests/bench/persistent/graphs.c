/* The stand-in driver, with a stream and its graphs. Launches that are captured run at once. */
#include "../../runtime/stand_in.c"

#define STREAM ((CUstream)0x7e0000000010)
#define CONDITION 0xfedcba9876543210ull
#define LAST_NODE ((CUgraphNode)0x7d0000000001)
#define LOOP_NODE ((CUgraphNode)0x7d0000000002)

struct CUgraph_st { const char *name; };
static struct CUgraph_st outer = {"outer"}, inner = {"body"};
static CUgraph bodies[] = {&inner}, captured;
static const CUgraphNode last[] = {LAST_NODE};
static const CUgraphEdgeData edges[1];

int node_bytes = sizeof(CUgraphNodeParams), has_conditionals = 1;

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  NEEDS_CONTEXT;
  REQUIRE(flags == CU_STREAM_DEFAULT, INVALID_VALUE);
  *stream = STREAM;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **address, size_t bytes) {
  NEEDS_CONTEXT;
  *address = malloc(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  NEEDS_CONTEXT;
  REQUIRE(stream == STREAM, INVALID_HANDLE);
  memcpy(to, (void *)from, bytes);
  return done("read %zu", bytes);
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *after,
                                     const CUgraphEdgeData *data, size_t count,
                                     CUstreamCaptureMode how) {
  REQUIRE(stream == STREAM && !after && !data && !count, INVALID_VALUE);
  REQUIRE(!capturing && how == CU_STREAM_CAPTURE_MODE_RELAXED, ILLEGAL_STATE);
  capturing = 1, captured = graph;
  return done("capture %s", graph->name);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode how) {
  return cuStreamBeginCaptureToGraph(stream, &outer, NULL, NULL, 0, how);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  REQUIRE(stream == STREAM && capturing, ILLEGAL_STATE);
  capturing = 0, *graph = captured;
  return done("end");
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **after,
                                const CUgraphEdgeData **data, size_t *count) {
  REQUIRE(stream == STREAM && capturing && !id, ILLEGAL_STATE);
  *status = CU_STREAM_CAPTURE_STATUS_ACTIVE, *graph = captured;
  *after = last, *data = edges, *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle *condition, CUgraph graph,
                                        CUcontext context, unsigned first, unsigned flags) {
  REQUIRE(has_conditionals, NOT_SUPPORTED);
  REQUIRE(graph == &outer && context == CONTEXT(0), INVALID_VALUE);
  REQUIRE(first == 1 && flags == CU_GRAPH_COND_ASSIGN_DEFAULT, INVALID_VALUE);
  *condition = CONDITION;
  return CUDA_SUCCESS;
}

CUresult cuGraphAddNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                        const CUgraphEdgeData *data, size_t count, CUgraphNodeParams *given) {
  CUgraphNodeParams loop;
  memset(&loop, 0, sizeof loop);
  loop.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
  loop.conditional.handle = CONDITION;
  loop.conditional.type = CU_GRAPH_COND_TYPE_WHILE;
  loop.conditional.size = 1;
  loop.conditional.ctx = CONTEXT(0);
  REQUIRE(!memcmp(&loop, given, sizeof loop), INVALID_VALUE);
  REQUIRE(graph == &outer && after == last && data == edges && count == 1, INVALID_VALUE);
  *node = LOOP_NODE, given->conditional.phGraph_out = bodies;
  return done("while");
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *after,
                                           const CUgraphEdgeData *data, size_t count,
                                           unsigned flags) {
  REQUIRE(stream == STREAM && capturing, ILLEGAL_STATE);
  REQUIRE(count == 1 && *after == LOOP_NODE && !data, INVALID_VALUE);
  REQUIRE(flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES, INVALID_VALUE);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *runnable, CUgraph graph, unsigned long long flags) {
  REQUIRE(!capturing && graph == &outer && !flags, INVALID_VALUE);
  *runnable = (CUgraphExec)graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
  NEEDS_CONTEXT;
  REQUIRE(runnable == (CUgraphExec)&outer && stream == STREAM, INVALID_VALUE);
  return done("replay");
}
