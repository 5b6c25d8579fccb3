#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace systole {

// Which Python exception an error becomes.
enum class ErrorKind : unsigned char {
  runtime,
  index,
  value,
  out_of_memory,
  not_implemented,
  linalg
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

[[noreturn]] void fail_with(const std::string& message);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  fail_with(concat(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

// "1.50 GiB", as PyTorch's out-of-memory messages write sizes.
std::string format_bytes(double bytes);
// `details` is one or more whole sentences.
Error out_of_memory(const std::string& details);

}  // namespace systole
