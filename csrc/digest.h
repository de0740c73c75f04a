#pragma once

namespace packattn {

// A hash of csrc/ and its flags, then the version of nvcc. It ties a result of `packattn tune` to
// the kernels that it tested.
const char* source_digest();

// The architectures that have machine code, as in "80 90".
const char* built_archs();

}  // namespace packattn
