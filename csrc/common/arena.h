// Divides a workspace into arrays. With a null workspace, it only adds up their sizes.
#pragma once

#include <cstdint>

namespace packattn {

class Arena {
 public:
  explicit Arena(void* workspace) : start_(reinterpret_cast<uintptr_t>(workspace)) {}

  // No two arrays share a cache line, if the workspace starts one.
  template <typename T>
  T* take(int64_t count) {
    const uintptr_t address = start_ + bytes_;
    bytes_ += (count * sizeof(T) + kLine - 1) / kLine * kLine;
    return reinterpret_cast<T*>(address);
  }

  int64_t bytes() const { return bytes_; }

 private:
  static constexpr int kLine = 128;

  uintptr_t start_;
  int64_t bytes_ = 0;
};

}  // namespace packattn
