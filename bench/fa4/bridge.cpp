// What the host code that CuTe DSL generates needs of the DSL's runtime library, on top of the
// emulator's CUDA runtime. The real library would bring a CUDA runtime of its own.

extern "C" {

int cudaDeviceGetAttribute(int* value, int attribute, int device);
int cudaFuncSetAttribute(const void* kernel, int attribute, int value);
int cudaGetDevice(int* device);
const char* cudaGetErrorString(int error);
int cudaLaunchKernelExC(const void* launch, const void* kernel, void** arguments);
int cudaLibraryGetKernel(const void** kernel, const void* library, const char* name);
int cudaLibraryLoadData(const void** library, const void* image, ...);
int cudaSetDevice(int device);
void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

int _cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

int _cudaFuncSetAttribute(const void* kernel, int attribute, int value) {
  return cudaFuncSetAttribute(kernel, attribute, value);
}

int _cudaKernelSetAttributeForDevice(const void* kernel, int attribute, int value, int /*device*/) {
  return cudaFuncSetAttribute(kernel, attribute, value);
}

int _cudaGetDevice(int* device) { return cudaGetDevice(device); }
int _cudaSetDevice(int device) { return cudaSetDevice(device); }

int _cudaLaunchKernelEx(const void* launch, const void* kernel, void** arguments) {
  return cudaLaunchKernelExC(launch, kernel, arguments);
}

int _cudaLibraryGetKernel(const void** kernel, const void* library, const char* name) {
  return cudaLibraryGetKernel(kernel, library, name);
}

int _cudaLibraryLoadData(const void** library, const void* image, ...) {
  return cudaLibraryLoadData(library, image);
}

// It is asked only for static shared memory, which the DSL's kernels do not use. If one did, it
// would then opt in to too much dynamic shared memory, and the emulator would refuse that.
int _cuKernelGetAttribute(int* value, int attribute, const void* /*kernel*/, int /*device*/) {
  constexpr int kSharedSizeBytes = 1, kNotSupported = 801;
  *value = 0;
  return attribute == kSharedSizeBytes ? 0 : kNotSupported;
}

void CuteDSLRT_TVMFFISetRaisedCudaError(void* /*raise*/, int error) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", cudaGetErrorString(error));
}

int cuda_dialect_init_library_once(const void** library, int (*load)(const void**),
                                   int (*set_up)(const void**, int device), void* raise) {
  if (*library) return 0;
  const void* loaded = nullptr;
  int error = load(&loaded);
  if (!error) error = set_up(&loaded, 0);
  if (error) return CuteDSLRT_TVMFFISetRaisedCudaError(raise, error), -1;
  *library = loaded;
  return 0;
}

void cuda_dialect_unload_library_once(const void**) {}

}  // extern "C"
