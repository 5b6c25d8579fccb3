#pragma once

#include <atomic>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>

namespace systole::compile {

// Compiled programs in a folder that many processes share. Nothing here throws: whatever is wrong
// with the folder or an entry costs a compile, and at most one warning.
class DiskCache {
 public:
  // An empty folder switches it off.
  DiskCache(std::filesystem::path folder, int64_t limit_bytes)
      : folder_(std::move(folder)), limit_(limit_bytes) {}

  // While one process has the claim on a key, others wait for what it will store.
  class Claim {
   public:
    Claim(DiskCache& cache, const std::string& key, bool waits);
    ~Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;

    bool is_anothers() const { return is_anothers_; }

   private:
    int file_ = -1;
    bool is_anothers_ = false;
  };

  bool usable();
  // An entry holds its whole key, so no other key's bytes are ever returned.
  std::optional<std::string> load(const std::string& key);
  void store(const std::string& key, const std::string& bytes);
  void warn(const std::string& problem);

 private:
  void evict();

  const std::filesystem::path folder_;
  const int64_t limit_;
  std::once_flag checked_;
  bool usable_ = false;
  std::atomic<bool> warned_ = false;
  // What may still be written before the folder is measured again.
  std::atomic<int64_t> allowance_ = 0;
};

}  // namespace systole::compile
