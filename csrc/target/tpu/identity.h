#pragma once

#include <string>

namespace systole::target::tpu {

// Equal for copies of one build of libtpu.
std::string library_digest(const std::string& library);
// The cache identity for a kind of chip. It names nothing of this host, so that a program can be
// compiled on another.
std::string identity(const std::string& library, const std::string& kind);

}  // namespace systole::target::tpu
