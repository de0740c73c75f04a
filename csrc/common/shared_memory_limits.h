// A kernel needs an opt-in for more than 48 KB of dynamic shared memory. It lasts as long as the
// device's context, so only the first launch has to ask the driver.
#pragma once

#include <mutex>
#include <unordered_map>

#include "common/status.h"

namespace packattn {

// What each kernel has been granted on one device. Autograd launches from a thread of its own.
class SharedMemoryLimits {
 public:
  // The device must be current. A limit never falls, so no launch can undercut another thread's.
  void reserve(const void* kernel, int bytes) {
    if (bytes < kDefault) return;  // not at the limit itself, in case a GPU reserves part of it
    const std::lock_guard lock(mutex_);
    int& granted = granted_[kernel];
    if (bytes <= granted) return;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "reserve shared memory");
    granted = bytes;
  }

 private:
  static constexpr int kDefault = 48 * 1024;

  std::mutex mutex_;
  std::unordered_map<const void*, int> granted_;
};

}  // namespace packattn
