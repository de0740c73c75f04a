// A CUDA driver and runtime that only count their calls. It has what Triton's launcher and
// packattn's extension use. It needs no CUDA header: a C function may ignore its arguments.

#include <cstdint>
#include <cstring>
#include <string>

namespace {

struct Counter {
  explicit Counter(const char* function) : name(function), next(first) { first = this; }

  static inline Counter* first = nullptr;
  const char* name;
  Counter* next;
  int64_t calls = 0;
};

constexpr int kSuccess = 0, kNotSupported = 801;
void* const kHandle = &Counter::first;  // any that is not null

}  // namespace

#define EXPORT extern "C" [[gnu::visibility("default")]]
#define COUNTED(function, parameters, ...) \
  EXPORT int function parameters {         \
    static Counter counter(#function);     \
    ++counter.calls;                       \
    __VA_ARGS__;                           \
    return kSuccess;                       \
  }
#define UNSUPPORTED(function) \
  EXPORT int function() { return kNotSupported; }

// A line of "function calls" for each function that has been called.
EXPORT const char* null_driver_calls() {
  static std::string lines;
  lines.clear();
  for (const Counter* counter = Counter::first; counter; counter = counter->next) {
    lines += std::string(counter->name) + " " + std::to_string(counter->calls) + "\n";
  }
  return lines.c_str();
}

// The driver.

COUNTED(cuCtxGetCurrent, (void** context), *context = kHandle)
COUNTED(cuDeviceGet, (int* device), *device = 0)
COUNTED(cuDeviceGetAttribute, (int* value), *value = 227 * 1024)  // only shared memory matters
COUNTED(cuFuncGetAttribute, (int* value), *value = 1024)          // only the most threads matter
COUNTED(cuFuncSetAttribute, ())
COUNTED(cuFuncSetCacheConfig, ())
COUNTED(cuLaunchKernelEx, ())
COUNTED(cuModuleGetFunction, (void** function), *function = kHandle)
COUNTED(cuModuleLoadData, (void** module), *module = kHandle)
COUNTED(cuModuleUnload, ())
COUNTED(cuPointerGetAttribute, ())
COUNTED(cuTensorMapEncodeTiled, (void* map), std::memset(map, 0, 128))

// The runtime, whose functions wrap the driver's.

COUNTED(cudaDriverGetVersion, (int* version), *version = 99000)
COUNTED(cudaFuncSetAttribute, ())
COUNTED(cudaGetDevice, (int* device), *device = 0)
COUNTED(cudaGetDriverEntryPointByVersion, (const char*, void** found, int, uint64_t, int* missing),
        *found = reinterpret_cast<void*>(cuTensorMapEncodeTiled), *missing = 0)
COUNTED(cudaLaunchKernel, ())
COUNTED(cudaMemsetAsync, ())

EXPORT const char* cudaGetErrorString() { return "the null driver does not support this"; }
EXPORT int cuGetErrorString(int, const char** text) { return *text = cudaGetErrorString(), 0; }

// What nvcc's generated code calls as the extension loads.

EXPORT void* __cudaRegisterFatBinary(void* binary) { return binary; }
EXPORT void __cudaRegisterFatBinaryEnd() {}
EXPORT void __cudaRegisterFunction() {}
EXPORT void __cudaRegisterVar() {}
EXPORT void __cudaUnregisterFatBinary() {}

// Linked against, and never called.

UNSUPPORTED(cuCtxGetDevice)
UNSUPPORTED(cuCtxGetLimit)
UNSUPPORTED(cuCtxSetCurrent)
UNSUPPORTED(cuCtxSetLimit)
UNSUPPORTED(cuDevicePrimaryCtxRetain)
UNSUPPORTED(cuDriverGetVersion)
UNSUPPORTED(cuPointerGetAttributes)
UNSUPPORTED(cuStreamIsCapturing)
UNSUPPORTED(cudaSetDevice)
UNSUPPORTED(__cudaGetKernel)
UNSUPPORTED(__cudaInitModule)
UNSUPPORTED(__cudaLaunchKernel)
UNSUPPORTED(__cudaPopCallConfiguration)
