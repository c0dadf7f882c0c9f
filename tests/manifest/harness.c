/* Makes the C example a function that returns its exit status, and notes each launch's attributes. */
#include <cuda.h>
#include <setjmp.h>
#include <stdlib.h>

static jmp_buf back;
unsigned attribute_mask;

static CUresult spy(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  attribute_mask = 0;
  for (unsigned i = 0; i < config->numAttrs; i++) attribute_mask |= 1u << config->attrs[i].id;
  return cuLaunchKernelEx(config, function, parameters, extra);
}

#define cuLaunchKernelEx spy
#define exit(status) longjmp(back, status)
#define main example
#include "launch.c"

int run(int count, char **words) {
  int status = setjmp(back);
  return status ? status : example(count, words);
}
