// The module packattn._C. It takes addresses and strides and includes no header of torch, so one
// build serves every version of torch. packattn/backends/cuda is its only caller.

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

using Address = uintptr_t;

// An address, then the bytes from one row, one token and one head to the next.
using StridedArgument = std::tuple<Address, int64_t, uint32_t, uint32_t>;

// The fields of Device.
using DeviceArgument = std::tuple<int, int, int, int, Address>;

void require(bool holds, const char* name, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string(name) + " must " + rule);
}

template <typename T>
T* pointer(Address address, const char* name, Address alignment = alignof(T)) {
  require(address != 0, name, "not be null");
  require(address % alignment == 0, name, "be aligned");
  return reinterpret_cast<T*>(address);
}

template <typename T>
T* optional_pointer(Address address, const char* name) {
  return address ? pointer<T>(address, name) : nullptr;
}

char* vectors(Address address, const char* name) { return pointer<char>(address, name, 16); }

Strided strided(const StridedArgument& argument, const char* name) {
  const auto [address, row, token, head] = argument;
  require((row | token | head) % 16 == 0, name, "have strides that are multiples of 16 bytes");
  return {vectors(address, name), row, token, head};
}

// Hidden scores are minus infinity before they are scaled, so this must be neither 0 nor infinite.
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

class Call {
 public:
  Call(const DeviceArgument& device, bool is_bf16, int tokens, int row_length, int heads,
       int kv_heads, int dim, const StridedArgument& q, const StridedArgument& k,
       const StridedArgument& v, Address offsets, Address used, int slots, int window_left,
       int window_right, double scale, bool deterministic) {
    require(dim == 64 || dim == 128, "dim", "be 64 or 128");
    require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "heads",
            "be a positive multiple of kv_heads");
    require(row_length > 0 && tokens > 0 && tokens % row_length == 0, "tokens",
            "be a positive multiple of row_length");
    require(slots >= 0 && int64_t{tokens} * heads + slots < kIndexLimit, "tokens * heads + slots",
            "be below INDEX_LIMIT");
    require(std::abs(scale) <= FLT_MAX, "scale", "be finite in float32");
    const auto bounded = [&](int side) { return side < 0 ? tokens : std::min(side, tokens); };

    problem_.element = is_bf16 ? Element::kBf16 : Element::kFp16;
    problem_.dim = dim;
    problem_.q = strided(q, "q");
    problem_.k = strided(k, "k");
    problem_.v = strided(v, "v");
    problem_.offsets = pointer<int>(offsets, "offsets");
    problem_.used = optional_pointer<int>(used, "used");
    problem_.slots = slots;
    problem_.tokens = tokens;
    problem_.row_length = Divisor(row_length);
    problem_.heads = heads;
    problem_.kv_heads = kv_heads;
    problem_.group = Divisor(heads / kv_heads);
    problem_.window_left = bounded(window_left);
    problem_.window_right = bounded(window_right);
    problem_.scale = static_cast<float>(scale);
    problem_.scale_log2 = in_base_2(scale);
    problem_.deterministic = deterministic;

    const auto [index, capability, multiprocessors, shared_memory, stream] = device;
    device_ = {index, capability, multiprocessors, shared_memory, reinterpret_cast<void*>(stream)};
  }

  int64_t forward_workspace_bytes() const { return packattn::forward_workspace_bytes(device_); }

  void forward(Address out, Address lse, Address workspace) const {
    packattn::forward({problem_, vectors(out, "out"), pointer<float>(lse, "lse"),
                       forward_workspace_bytes() ? vectors(workspace, "workspace") : nullptr},
                      device_);
  }

  int64_t workspace_bytes() const { return packattn::workspace_bytes(problem_, device_); }

  void backward(const StridedArgument& d_out, Address out, Address lse, Address d_lse, Address d_q,
                Address d_k, Address d_v, Address workspace) const {
    packattn::backward({problem_, strided(d_out, "d_out"), vectors(out, "out"),
                        pointer<float>(lse, "lse"), optional_pointer<float>(d_lse, "d_lse"),
                        vectors(d_q, "d_q"), vectors(d_k, "d_k"), vectors(d_v, "d_v"),
                        workspace_bytes() ? pointer<float>(workspace, "workspace", 16) : nullptr},
                       device_);
  }

 private:
  Problem problem_;
  Device device_;
};

}  // namespace
}  // namespace packattn

PYBIND11_MODULE(_C, module) {
  using packattn::Address, packattn::Call, packattn::DeviceArgument, packattn::StridedArgument;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;  // a launch waits if the queue is full

  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.attr("SOURCE_DIGEST") = packattn::source_digest();
  module.attr("ARCHS") = packattn::built_archs();
  module.attr("INDEX_LIMIT") = packattn::kIndexLimit;
  module.def("driver_version", &packattn::driver_version);
  py::class_<Call>(module, "Call", py::module_local())
      .def(py::init<const DeviceArgument&, bool, int, int, int, int, int, const StridedArgument&,
                    const StridedArgument&, const StridedArgument&, Address, Address, int, int, int,
                    double, bool>())
      .def("forward_workspace_bytes", &Call::forward_workspace_bytes)
      .def("forward", &Call::forward, py::arg("out"), py::arg("lse"), py::arg("workspace") = 0,
           WithoutGil())
      .def("workspace_bytes", &Call::workspace_bytes)
      .def("backward", &Call::backward, WithoutGil());
}
