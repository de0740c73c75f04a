// The least host code that goes through the runtime: an attribute, a launch and an error code.

struct Row {
  int count;
  float* values;
};

__global__ void reverse_row(Row row) {
  extern __shared__ float copy[];
  copy[threadIdx.x] = row.values[threadIdx.x];
  __syncthreads();
  row.values[threadIdx.x] = copy[row.count - 1 - threadIdx.x];
}

extern "C" int reverse(float* values, int count, int shared_bytes, bool opt_in) {
  if (opt_in) {
    cudaFuncSetAttribute(reverse_row, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  }
  reverse_row<<<1, count, shared_bytes>>>({count, values});
  return cudaGetLastError();
}

extern "C" int reverse_with_attribute(float* values, int count, int attribute, int value) {
  cudaLaunchAttribute only = {cudaLaunchAttributeID(attribute)};
  only.val.cooperative = value;  // each attribute's value starts here
  const cudaLaunchConfig_t launch = {1, unsigned(count), 1024, nullptr, &only, 1};
  return cudaLaunchKernelEx(&launch, reverse_row, Row{count, values});
}

extern "C" int clear(float* values, int count) {
  return cudaMemsetAsync(values, 0, count * sizeof(float));
}
