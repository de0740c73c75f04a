#include "dispatch.h"

#include <exception>

#include "common/status.h"
#include "sm80/kernels.h"
#include "sm90/kernels.h"

namespace packattn {
namespace {

// Makes a device current for a while, so that a launch goes where its tensors are.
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

  // An exception that is already on its way has the first cause, so it is the one to keep.
  ~DeviceGuard() noexcept(false) {
    if (previous_ < 0) return;
    const cudaError_t status = cudaSetDevice(previous_);
    if (std::uncaught_exceptions() == 0) check(status, "restore the current device");
  }

 private:
  int previous_ = -1;
};

// No later GPU has this form of wgmma.
bool is_hopper(const Device& device) { return device.capability == 90; }

}  // namespace

int64_t forward_workspace_bytes(const Device& device) {
  return is_hopper(device) ? sm90::kCounterBytes : 0;
}

void forward(const Forward& problem, const Device& device) {
  const DeviceGuard guard(device.index);
  is_hopper(device) ? sm90::forward(problem, device) : sm80::forward(problem, device);
}

int64_t workspace_bytes(const Problem& problem, const Device& device) {
  return is_hopper(device) ? sm90::workspace_bytes(problem) : sm80::workspace_bytes(problem);
}

void backward(const Backward& problem, const Device& device) {
  const DeviceGuard guard(device.index);
  is_hopper(device) ? sm90::backward(problem, device) : sm80::backward(problem, device);
}

}  // namespace packattn
