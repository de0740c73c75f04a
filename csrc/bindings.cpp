// The module packattn._C. It takes addresses and strides and includes no header of torch, so one
// build serves every version of torch. packattn/backends/cuda is its only caller:
//
//   gpu = CudaGpu(...)            one for each device
//   setup = CudaSetup(gpu, ...)   the shapes, the strides and the options that are numbers
//   setup.forward(...)            or setup.backward(...): the stream and the addresses
//
// Options go under their names in backends/call.py. A model's layers share one setup, so a launch
// only parses addresses. Pass those by position: pybind11 takes longer to match keywords than the
// rest of a launch takes.

#include <cuda_runtime_api.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <stdexcept>
#include <string>
#include <tuple>

#include "common/shared_memory_limits.h"
#include "common/status.h"
#include "digest.h"
#include "dispatch.h"

namespace py = pybind11;

namespace packattn {
namespace {

// The batch, token and head strides in bytes.
using Strides = std::tuple<int64_t, uint32_t, uint32_t>;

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

// The address is still to be set.
StridedTensor strided(const Strides& strides, const char* name) {
  const auto [batch, token, head] = strides;
  require((batch | token | head) % 16 == 0, name, "have strides that are multiples of 16 bytes");
  return {nullptr, batch, token, head};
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

class CudaGpu {
 public:
  CudaGpu(int index, int capability, int multiprocessors, int shared_memory)
      : device_{index, capability, multiprocessors, shared_memory, &limits_, nullptr} {}

  CudaDevice on(uintptr_t stream) const {
    CudaDevice device = device_;
    device.stream = reinterpret_cast<void*>(stream);
    return device;
  }

 private:
  SharedMemoryLimits limits_;
  CudaDevice device_;
};

// The addresses that both passes take: q, k, v, cu_seqlens_q, seqused_q and sinks.
using Inputs = std::tuple<uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t>;

// A validated call, without its addresses.
class CudaSetup {
 public:
  CudaSetup(const CudaGpu& gpu, bool is_bf16, int tokens, int row_length, int heads, int kv_heads,
            int head_dim, int num_segments, const Strides& q_strides, const Strides& k_strides,
            const Strides& v_strides, double scale, int window_left, int window_right,
            double softcap, bool deterministic, bool has_sinks)
      : gpu_(gpu) {
    require(head_dim == 64 || head_dim == 96 || head_dim == 128, "head_dim", "be 64, 96 or 128");
    require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "heads",
            "be a positive multiple of kv_heads");
    require(row_length > 0 && tokens > 0 && tokens % row_length == 0, "tokens",
            "be a positive multiple of row_length");
    require(num_segments >= 0 && int64_t{tokens} * heads + num_segments < kIndexLimit,
            "tokens * heads + num_segments", "be below INDEX_LIMIT");
    require(std::abs(scale) <= FLT_MAX, "scale", "be finite in float32");
    require(softcap >= 0 && softcap <= FLT_MAX, "softcap",
            "be finite in float32, and not negative");
    const auto bounded = [&](int side) { return side < 0 ? tokens : std::min(side, tokens); };

    params_.element = is_bf16 ? Element::kBf16 : Element::kFp16;
    params_.head_dim = head_dim;
    params_.q = strided(q_strides, "q");
    params_.k = strided(k_strides, "k");
    params_.v = strided(v_strides, "v");
    params_.num_segments = num_segments;
    params_.tokens = tokens;
    params_.row_length = Divisor(row_length);
    params_.heads = heads;
    params_.kv_heads = kv_heads;
    params_.group = Divisor(heads / kv_heads);
    params_.window_left = bounded(window_left);
    params_.window_right = bounded(window_right);
    params_.scale = static_cast<float>(scale);
    params_.scale_log2 = in_base_2(softcap ? softcap : scale);
    params_.scale_over_softcap =
        softcap ? std::clamp<double>(scale / softcap, -FLT_MAX, FLT_MAX) : 0;
    params_.has_softcap = softcap != 0;
    params_.has_sinks = has_sinks;
    params_.deterministic = deterministic;
  }

  int64_t forward_workspace_bytes() const {
    return packattn::forward_workspace_bytes(params_, gpu_.on(0));
  }

  void forward(uintptr_t stream, const Inputs& inputs, uintptr_t out, uintptr_t lse,
               uintptr_t workspace) const {
    packattn::forward({bound(inputs), tensor_data(out, "out"), pointer<float>(lse, "lse"),
                       forward_workspace_bytes() ? tensor_data(workspace, "workspace") : nullptr},
                      gpu_.on(stream));
  }

  int64_t backward_workspace_bytes() const {
    return packattn::backward_workspace_bytes(params_, gpu_.on(0));
  }

  void backward(uintptr_t stream, const Inputs& inputs, uintptr_t d_out,
                const Strides& d_out_strides, uintptr_t out, uintptr_t lse, uintptr_t d_lse,
                uintptr_t d_q, uintptr_t d_k, uintptr_t d_v, uintptr_t d_sinks,
                uintptr_t workspace) const {
    StridedTensor d_out_tensor = strided(d_out_strides, "d_out");
    d_out_tensor.data = tensor_data(d_out, "d_out");
    packattn::backward(
        {bound(inputs), d_out_tensor, tensor_data(out, "out"), pointer<float>(lse, "lse"),
         optional_pointer<float>(d_lse, "d_lse"), tensor_data(d_q, "d_q"), tensor_data(d_k, "d_k"),
         tensor_data(d_v, "d_v"), params_.has_sinks ? pointer<float>(d_sinks, "d_sinks") : nullptr,
         tensor_data(workspace, "workspace")},
        gpu_.on(stream));
  }

 private:
  AttentionParams bound(const Inputs& inputs) const {
    const auto [q, k, v, cu_seqlens_q, seqused_q, sinks] = inputs;
    AttentionParams params = params_;
    params.q.data = tensor_data(q, "q");
    params.k.data = tensor_data(k, "k");
    params.v.data = tensor_data(v, "v");
    params.cu_seqlens = pointer<int>(cu_seqlens_q, "cu_seqlens_q");
    params.seqused = optional_pointer<int>(seqused_q, "seqused_q");
    params.sinks = params.has_sinks ? pointer<float>(sinks, "sinks") : nullptr;
    return params;
  }

  const CudaGpu& gpu_;
  AttentionParams params_{};
};

}  // namespace
}  // namespace packattn

PYBIND11_MODULE(_C, module) {
  using namespace py::literals;
  using packattn::CudaGpu, packattn::CudaSetup, packattn::Strides;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;  // a launch waits if the queue is full

  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.attr("SOURCE_DIGEST") = packattn::source_digest();
  module.attr("ARCHS") = packattn::built_archs();
  module.attr("INDEX_LIMIT") = packattn::kIndexLimit;
  module.def("driver_version", &packattn::driver_version);

  py::class_<CudaGpu>(module, "CudaGpu", py::module_local())
      .def(py::init<int, int, int, int>(), py::kw_only(), "index"_a, "capability"_a,
           "multiprocessors"_a, "shared_memory"_a);

  py::class_<CudaSetup>(module, "CudaSetup", py::module_local())
      .def(py::init<const CudaGpu&, bool, int, int, int, int, int, int, Strides, Strides, Strides,
                    double, int, int, double, bool, bool>(),
           py::keep_alive<1, 2>(), "gpu"_a, py::kw_only(), "is_bf16"_a, "tokens"_a, "row_length"_a,
           "heads"_a, "kv_heads"_a, "head_dim"_a, "num_segments"_a, "q_strides"_a, "k_strides"_a,
           "v_strides"_a, "scale"_a, "window_left"_a, "window_right"_a, "softcap"_a,
           "deterministic"_a, "has_sinks"_a)
      .def("forward_workspace_bytes", &CudaSetup::forward_workspace_bytes)
      .def("forward", &CudaSetup::forward, "stream"_a, "inputs"_a, "out"_a, "lse"_a, "workspace"_a,
           WithoutGil())
      .def("backward_workspace_bytes", &CudaSetup::backward_workspace_bytes)
      .def("backward", &CudaSetup::backward, "stream"_a, "inputs"_a, "d_out"_a, "d_out_strides"_a,
           "out"_a, "lse"_a, "d_lse"_a, "d_q"_a, "d_k"_a, "d_v"_a, "d_sinks"_a, "workspace"_a,
           WithoutGil());
}
