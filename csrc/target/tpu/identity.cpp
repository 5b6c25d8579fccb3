#include "target/tpu/identity.h"

#include <filesystem>
#include <fstream>

#include "target/common.h"

namespace systole::target::tpu {

// Reading all of libtpu would take a second. Its start holds the linker's build ID.
std::string library_digest(const std::string& library) {
  std::string start(1 << 20, '\0');
  std::ifstream(library, std::ios::binary).read(start.data(), std::ssize(start));
  std::error_code ignored;
  return concat(std::filesystem::file_size(library, ignored), '-', std::hex,
                std::hash<std::string>()(start));
}

std::string identity(const std::string& library, const std::string& kind) {
  return concat("libtpu ", library_digest(library), '\n', kind, '\n', xla_variables());
}

}  // namespace systole::target::tpu
