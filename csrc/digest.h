#pragma once

namespace packattn {

// A hash of everything in csrc/. It ties a result of `packattn tune` to the kernels that it tested.
const char* source_digest();

}  // namespace packattn
