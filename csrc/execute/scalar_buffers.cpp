#include "execute/scalar_buffers.h"

namespace systole::execute {

pjrt::Upload ScalarBuffers::holding(const std::vector<int32_t>& words) {
  key_.clear();
  key_.add(words);
  if (const auto found = std::static_pointer_cast<const pjrt::Upload>(recent_.find(key_.view()))) {
    if (!found->done->has_failed()) return *found;
    recent_.clear();
  }
  const Type type{i32, {std::ssize(words)}};
  const auto upload = std::make_shared<const pjrt::Upload>(
      device_.executor.upload(device_.handle, type, words.data(), nullptr));
  recent_.add(key_.view(), upload, type.bytes());
  return *upload;
}

}  // namespace systole::execute
