// In a file of its own, because any change to another source changes it.

#include "digest.h"

const char* packattn::source_digest() { return PACKATTN_SOURCE_DIGEST; }
const char* packattn::built_archs() { return PACKATTN_ARCHS; }
