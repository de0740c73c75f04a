// Stands in for the CUDA runtime. It needs no CUDA header: the declarations below repeat the
// runtime's ABI. Whatever takes a decision is passed on to runtime.py.

#include <cstdint>
#include <cstring>
#include <map>
#include <set>
#include <span>
#include <string>

namespace {

enum Error { kSuccess = 0, kInvalidValue = 1, kInvalidDeviceFunction = 98, kNotSupported = 801 };

struct Dim3 {
  unsigned x, y, z;
};

struct Configuration {
  Dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

struct LaunchAttribute {
  enum : int { kCooperative = 2, kProgrammaticStreamSerialization = 6 } id;
  alignas(8) int value[16];

  // A launch that is allowed to overlap the one before it need not do so.
  bool is_emulated() const {
    return id == kProgrammaticStreamSerialization || (id == kCooperative && !value[0]);
  }
};

struct ExtendedConfiguration : Configuration {
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Also in runtime.py. Each returns an error message, or null.
struct Host {
  const char* (*launch)(const char* kernel, const Dim3* grid, const Dim3* block,
                        size_t shared_bytes, void** arguments);
  const char* (*set_attribute)(const char* kernel, int attribute, int value);
  const char* (*get_attribute)(int* value, int attribute);
  const char* (*fill)(void* address, int byte, size_t count);
  const char* (*encode_tiled)(void* map, int type, uint32_t rank, void* address,
                              const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                              const uint32_t* element_strides, int interleave, int swizzle,
                              int fill);
} host;

thread_local Configuration pushed;
thread_local int last_error;
thread_local std::string last_message;

// Kernels register before this file's own globals are constructed.
std::map<const void*, std::string>& names() {
  static std::map<const void*, std::string> names;
  return names;
}

int status(const char* message, Error error = kInvalidValue) {
  if (!message) return kSuccess;
  last_message = message;
  return last_error = error;
}

int unknown_kernel() { return status("the function is not a kernel", kInvalidDeviceFunction); }

int encode_tiled(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                 const uint64_t* strides, const uint32_t* box, const uint32_t* element_strides,
                 int interleave, int swizzle, int /*l2_promotion*/, int fill) {
  return status(host.encode_tiled(map, type, rank, address, sizes, strides, box, element_strides,
                                  interleave, swizzle, fill));
}

}  // namespace

extern "C" {

[[gnu::visibility("default")]] void emulator_connect(const Host* functions) { host = *functions; }

// What nvcc's generated code calls.

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, ...) {}
char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(void**, const void* stub, char*, const char* name, ...) {
  names()[stub] = name;
}

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
  pushed = {grid, block, shared_bytes, stream};
  return kSuccess;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid, *block = pushed.block;
  *shared_bytes = pushed.shared_bytes, *stream = pushed.stream;
  return kSuccess;
}

int __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return kSuccess;
}

// What host code calls. A launch has ended by the time that it returns.

int cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes,
                     void* /*stream*/) {
  if (!names().contains(stub)) return unknown_kernel();
  return status(host.launch(names()[stub].c_str(), &grid, &block, shared_bytes, arguments));
}

[[gnu::alias("cudaLaunchKernel")]] int __cudaLaunchKernel(const void*, Dim3, Dim3, void**, size_t,
                                                          void*);

int cudaLaunchKernelExC(const ExtendedConfiguration* launch, const void* stub, void** arguments) {
  for (const LaunchAttribute& each : std::span(launch->attributes, launch->attribute_count)) {
    if (each.is_emulated()) continue;
    const std::string message = "launch attribute " + std::to_string(each.id) + " is not emulated";
    return status(message.c_str(), kNotSupported);
  }
  return cudaLaunchKernel(stub, launch->grid, launch->block, arguments, launch->shared_bytes,
                          launch->stream);
}

// The image is not read: `emulator.link` is given the PTX of the kernels in it.
int cudaLibraryLoadData(const void** library, const void* image, ...) {
  return *library = image, kSuccess;
}

int cudaLibraryGetKernel(const void** kernel, const void* /*library*/, const char* name) {
  static std::set<std::string> handles;
  *kernel = &*handles.insert(name).first;
  names()[*kernel] = name;
  return kSuccess;
}

int cudaFuncSetAttribute(const void* stub, int attribute, int value) {
  if (!names().contains(stub)) return unknown_kernel();
  return status(host.set_attribute(names()[stub].c_str(), attribute, value));
}

int cudaDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  return status(host.get_attribute(value, attribute));
}

int cudaGetDriverEntryPoint(const char* symbol, void** function, uint64_t /*flags*/, int* missing) {
  const bool is_known = !std::strcmp(symbol, "cuTensorMapEncodeTiled");
  *function = is_known ? reinterpret_cast<void*>(encode_tiled) : nullptr;
  if (missing) *missing = !is_known;
  return kSuccess;
}

int cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned /*version*/,
                                     uint64_t flags, int* missing) {
  return cudaGetDriverEntryPoint(symbol, function, flags, missing);
}

int cudaMemsetAsync(void* address, int byte, size_t count, void* /*stream*/) {
  return status(host.fill(address, byte, count));
}

int cudaDriverGetVersion(int* version) { return *version = 99000, kSuccess; }  // never too old
int cudaGetDevice(int* device) { return *device = 0, kSuccess; }
int cudaSetDevice(int) { return kSuccess; }
int cudaDeviceSynchronize() { return kSuccess; }
int cudaStreamSynchronize(void*) { return kSuccess; }
int cudaPeekAtLastError() { return last_error; }

int cudaGetLastError() {
  const int error = last_error;
  last_error = kSuccess;
  return error;
}

const char* cudaGetErrorString(int error) { return error ? last_message.c_str() : "no error"; }

}  // extern "C"
