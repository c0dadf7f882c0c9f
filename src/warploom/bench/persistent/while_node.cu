// The condition of a graph's while node, which only CUDA C++ can set.
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long condition,
                                                                      unsigned int value);

// One thread makes what a level appended the next level. The stop grows with every round and may
// not pass the list's capacity, so the loop ends whatever the levels do.
extern "C" __global__ void next_level(const int *tail, int *bounds, long long capacity,
                                      unsigned long long condition) {
  int start = bounds[1], stop = *tail;
  bounds[0] = start;
  bounds[1] = stop;
  cudaGraphSetConditional(condition, start < stop && stop <= capacity);
}
