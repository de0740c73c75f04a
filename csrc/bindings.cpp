// The module packattn._C. It takes addresses and strides and includes no header of torch, so one
// build serves every version of torch. packattn/backends/cuda is its only caller:
//
//   setup = CudaSetup(...)   the device and the shapes, which the caller caches
//   call = setup.bind(...)   the inputs, and the options under their names in backends/call.py
//   call.forward(...)        or call.backward(...)

#include <cuda_runtime_api.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <stdexcept>
#include <string>
#include <tuple>

#include "common/status.h"
#include "digest.h"
#include "dispatch.h"

namespace py = pybind11;

namespace packattn {
namespace {

// An address, then the batch, token and head strides in bytes.
using StridedArgument = std::tuple<uintptr_t, int64_t, uint32_t, uint32_t>;

void require(bool condition, const char* name, const char* rule) {
  if (!condition) throw std::invalid_argument(std::string(name) + " must " + rule);
}

template <typename T>
T* pointer(uintptr_t address, const char* name, uintptr_t alignment = alignof(T)) {
  require(address != 0, name, "not be null");
  require(address % alignment == 0, name, "be aligned");
  return reinterpret_cast<T*>(address);
}

template <typename T>
T* optional_pointer(uintptr_t address, const char* name) {
  return address ? pointer<T>(address, name) : nullptr;
}

// Tensors are accessed 16 bytes at a time.
char* tensor_data(uintptr_t address, const char* name) { return pointer<char>(address, name, 16); }

StridedTensor strided(const StridedArgument& argument, const char* name) {
  const auto [address, batch, token, head] = argument;
  require((batch | token | head) % 16 == 0, name, "have strides that are multiples of 16 bytes");
  return {tensor_data(address, name), batch, token, head};
}

// Masked scores are minus infinity before they are scaled, so this must be neither 0 nor infinite.
float in_base_2(double scale) {
  const double size = std::clamp<double>(std::abs(scale) / std::log(2.0), FLT_MIN, FLT_MAX);
  return static_cast<float>(scale < 0 ? -size : size);
}

// The newest CUDA that the driver supports, or 0 with no driver. It needs no context.
int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "ask for the driver's version");
  return version;
}

// A validated call, ready to launch in either direction.
struct CudaCall {
  AttentionParams params;
  CudaDevice device;

  int64_t forward_workspace_bytes() const { return packattn::forward_workspace_bytes(device); }

  void forward(uintptr_t out, uintptr_t lse, uintptr_t workspace) const {
    packattn::forward({params, tensor_data(out, "out"), pointer<float>(lse, "lse"),
                       forward_workspace_bytes() ? tensor_data(workspace, "workspace") : nullptr},
                      device);
  }

  int64_t backward_workspace_bytes() const {
    return packattn::backward_workspace_bytes(params, device);
  }

  void backward(const StridedArgument& d_out, uintptr_t out, uintptr_t lse, uintptr_t d_lse,
                uintptr_t d_q, uintptr_t d_k, uintptr_t d_v, uintptr_t workspace) const {
    packattn::backward(
        {params, strided(d_out, "d_out"), tensor_data(out, "out"), pointer<float>(lse, "lse"),
         optional_pointer<float>(d_lse, "d_lse"), tensor_data(d_q, "d_q"), tensor_data(d_k, "d_k"),
         tensor_data(d_v, "d_v"),
         backward_workspace_bytes() ? pointer<float>(workspace, "workspace", 16) : nullptr},
        device);
  }
};

// The part of a call that depends only on the device, the dtype and the shapes of q and k.
class CudaSetup {
 public:
  CudaSetup(int device_index, int capability, int multiprocessors, int shared_memory, bool is_bf16,
            int tokens, int row_length, int heads, int kv_heads, int head_dim)
      : device_{device_index, capability, multiprocessors, shared_memory, nullptr} {
    require(head_dim == 64 || head_dim == 128, "head_dim", "be 64 or 128");
    require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "heads",
            "be a positive multiple of kv_heads");
    require(row_length > 0 && tokens > 0 && tokens % row_length == 0, "tokens",
            "be a positive multiple of row_length");
    params_.element = is_bf16 ? Element::kBf16 : Element::kFp16;
    params_.head_dim = head_dim;
    params_.tokens = tokens;
    params_.row_length = Divisor(row_length);
    params_.heads = heads;
    params_.kv_heads = kv_heads;
    params_.group = Divisor(heads / kv_heads);
  }

  CudaCall bind(uintptr_t stream, const StridedArgument& q, const StridedArgument& k,
                const StridedArgument& v, int num_segments, uintptr_t cu_seqlens_q,
                uintptr_t seqused_q, double scale, int window_left, int window_right,
                bool deterministic) const {
    const int tokens = params_.tokens;
    require(num_segments >= 0 && int64_t{tokens} * params_.heads + num_segments < kIndexLimit,
            "tokens * heads + num_segments", "be below INDEX_LIMIT");
    require(std::abs(scale) <= FLT_MAX, "scale", "be finite in float32");
    const auto bounded = [&](int side) { return side < 0 ? tokens : std::min(side, tokens); };

    CudaCall call{params_, device_};
    call.device.stream = reinterpret_cast<void*>(stream);
    call.params.q = strided(q, "q");
    call.params.k = strided(k, "k");
    call.params.v = strided(v, "v");
    call.params.num_segments = num_segments;
    call.params.cu_seqlens = pointer<int>(cu_seqlens_q, "cu_seqlens_q");
    call.params.seqused = optional_pointer<int>(seqused_q, "seqused_q");
    call.params.scale = static_cast<float>(scale);
    call.params.scale_log2 = in_base_2(scale);
    call.params.window_left = bounded(window_left);
    call.params.window_right = bounded(window_right);
    call.params.deterministic = deterministic;
    return call;
  }

 private:
  AttentionParams params_{};
  CudaDevice device_;
};

}  // namespace
}  // namespace packattn

PYBIND11_MODULE(_C, module) {
  using namespace py::literals;
  using packattn::CudaCall, packattn::CudaSetup;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;  // a launch waits if the queue is full

  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.attr("SOURCE_DIGEST") = packattn::source_digest();
  module.attr("ARCHS") = packattn::built_archs();
  module.attr("INDEX_LIMIT") = packattn::kIndexLimit;
  module.def("driver_version", &packattn::driver_version);

  py::class_<CudaCall>(module, "CudaCall", py::module_local())
      .def("forward_workspace_bytes", &CudaCall::forward_workspace_bytes)
      .def("forward", &CudaCall::forward, "out"_a, "lse"_a, "workspace"_a, WithoutGil())
      .def("backward_workspace_bytes", &CudaCall::backward_workspace_bytes)
      .def("backward", &CudaCall::backward, py::kw_only(), "d_out"_a, "out"_a, "lse"_a, "d_lse"_a,
           "d_q"_a, "d_k"_a, "d_v"_a, "workspace"_a, WithoutGil());

  py::class_<CudaSetup>(module, "CudaSetup", py::module_local())
      .def(py::init<int, int, int, int, bool, int, int, int, int, int>(), py::kw_only(),
           "device_index"_a, "capability"_a, "multiprocessors"_a, "shared_memory"_a, "is_bf16"_a,
           "tokens"_a, "row_length"_a, "heads"_a, "kv_heads"_a, "head_dim"_a)
      .def("bind", &CudaSetup::bind, py::kw_only(), "stream"_a, "q"_a, "k"_a, "v"_a,
           "num_segments"_a, "cu_seqlens_q"_a, "seqused_q"_a, "scale"_a, "window_left"_a,
           "window_right"_a, "deterministic"_a);
}
