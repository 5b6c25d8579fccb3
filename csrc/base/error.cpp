#include "base/error.h"

#include <iomanip>

namespace systole {

void fail_with(const std::string& message) { throw Error(ErrorKind::runtime, message); }

std::string format_bytes(double bytes) {
  const char* unit = "bytes";
  for (const char* larger : {"KiB", "MiB", "GiB"}) {
    if (bytes < 1024) break;
    bytes /= 1024;
    unit = larger;
  }
  return concat(std::fixed, std::setprecision(2), bytes, " ", unit);
}

}  // namespace systole
