// In a file of its own, because it changes with every other.

#include "digest.h"

const char* packattn::source_digest() { return PACKATTN_SOURCE_DIGEST; }
const char* packattn::built_archs() { return PACKATTN_ARCHS; }
