// The architectures that NVRTC's stand-in compiles for, which are those of NVRTC 13.0.
#include <algorithm>
#include <iterator>

#include "emulator.h"

static const int ARCHITECTURES[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

API int nvrtcGetNumSupportedArchs(int* count) {
  *count = std::size(ARCHITECTURES);
  return SUCCESS;
}

API int nvrtcGetSupportedArchs(int* architectures) {
  std::copy(std::begin(ARCHITECTURES), std::end(ARCHITECTURES), architectures);
  return SUCCESS;
}
