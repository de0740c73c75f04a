#include "dispatch.h"

#include <exception>

#include "common/status.h"
#include "sm80/kernels.h"
#include "sm90/kernels.h"

namespace packattn {
namespace {

// Makes a device current within a scope, so that a launch goes where its tensors are.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index) {
    if (index < 0) return;
    int current;
    check(cudaGetDevice(&current), "find the current device");
    if (current == index) return;
    check(cudaSetDevice(index), "select the device of q");
    previous_ = current;
  }

  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  // If an exception is already propagating, it has the first cause, so this one is dropped.
  ~DeviceGuard() noexcept(false) {
    if (previous_ < 0) return;
    const cudaError_t status = cudaSetDevice(previous_);
    if (std::uncaught_exceptions() == 0) check(status, "restore the current device");
  }

 private:
  int previous_ = -1;
};

// No later GPU has this form of wgmma.
bool is_hopper(const CudaDevice& device) { return device.capability == 90; }

}  // namespace

int64_t forward_workspace_bytes(const AttentionParams& params, const CudaDevice& device) {
  return is_hopper(device) ? sm90::forward_workspace_bytes(params, device) : 0;
}

void forward(const ForwardParams& params, const CudaDevice& device) {
  const DeviceGuard guard(device.index);
  is_hopper(device) ? sm90::forward(params, device) : sm80::forward(params, device);
}

int64_t backward_workspace_bytes(const AttentionParams& params, const CudaDevice& device) {
  return is_hopper(device) ? sm90::backward_workspace_bytes(params, device)
                           : sm80::backward_workspace_bytes(params, device);
}

void backward(const BackwardParams& params, const CudaDevice& device) {
  const DeviceGuard guard(device.index);
  is_hopper(device) ? sm90::backward(params, device) : sm80::backward(params, device);
}

}  // namespace packattn
