#include "compile/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <thread>
#include <vector>

#include "base/error.h"

namespace systole::compile {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// An entry is this line, a checksum of 16 digits, the key, a NUL and the program. The command line
// tool knows the files' names too.
constexpr std::string_view kFormat = "systole program 1\n";
constexpr std::string_view kPrefix = "systole-", kEntry = ".program", kPartial = ".partial";
constexpr size_t kDigits = 16;
// A stopped process can keep its claim for ever.
constexpr auto kLongestWait = 120s;

size_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }
std::string digest(std::string_view bytes) {
  return concat(std::hex, std::setw(kDigits), std::setfill('0'), hash_of(bytes));
}
std::string name_of(const std::string& key) { return concat(kPrefix, digest(key)); }

bool is_ours(const fs::path& path, std::string_view extension) {
  const std::string name = path.filename();
  return name.starts_with(kPrefix) && path.extension() == extension &&
         name.find_first_not_of("0123456789abcdef", kPrefix.size()) == kPrefix.size() + kDigits;
}

bool is_private(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

bool set_lock(int file, short type, off_t start, off_t length) {
  struct flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
  return fcntl(file, F_OFD_SETLK, &range) == 0;
}

}  // namespace

// A claim is a lock on one byte of a shared file, which the kernel lifts if its process is killed.
DiskCache::Claim::Claim(DiskCache& cache, const std::string& key, bool waits) {
  if (!cache.usable()) return;
  file_ = open((cache.folder_ / concat(kPrefix, "claims")).c_str(),
               O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (file_ >= 0 && !set_lock(file_, F_WRLCK, static_cast<off_t>(hash_of(key) >> 34), 1) &&
         (errno == EAGAIN || errno == EACCES) && std::chrono::steady_clock::now() < deadline) {
    is_anothers_ = !waits;
    if (is_anothers_) return;
    std::this_thread::sleep_for(10ms);
  }
}

DiskCache::Claim::~Claim() {
  if (file_ < 0) return;
  // Closing is not enough if a child was forked meanwhile.
  set_lock(file_, F_UNLCK, 0, 0);
  close(file_);
}

bool DiskCache::usable() {
  std::call_once(checked_, [&] {
    if (folder_.empty()) return;
    std::error_code ignored;
    fs::create_directories(folder_.parent_path(), ignored);
    struct stat status{};
    if ((mkdir(folder_.c_str(), 0700) != 0 && errno != EEXIST) ||
        stat(folder_.c_str(), &status) != 0) {
      warn(concat("cannot be made (", std::strerror(errno), ")"));
    } else if (!S_ISDIR(status.st_mode)) {
      warn("is not a folder");
    } else if (!is_private(status)) {
      // An entry is code that this process would run.
      warn("is not used, because other users can write to it");
    } else {
      usable_ = true;
    }
  });
  return usable_;
}

std::optional<std::string> DiskCache::load(const std::string& key) {
  const fs::path path = folder_ / concat(name_of(key), kEntry);
  struct stat status{};
  if (!usable() || lstat(path.c_str(), &status) != 0) return std::nullopt;
  std::string bytes;
  if (S_ISREG(status.st_mode) && is_private(status) && status.st_size <= limit_) {
    bytes.resize(status.st_size);
    std::ifstream(path, std::ios::binary).read(bytes.data(), status.st_size);
  }
  const std::string_view body =
      std::string_view(bytes).substr(std::min(bytes.size(), kFormat.size() + kDigits));
  if (!bytes.starts_with(concat(kFormat, digest(body)))) {
    warn("has an entry that is damaged or from another version, and will be replaced");
    return std::nullopt;
  }
  if (!body.starts_with(std::string_view(key.c_str(), key.size() + 1))) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return std::string(body.substr(key.size() + 1));
}

void DiskCache::store(const std::string& key, const std::string& bytes) {
  const std::string body = key + '\0' + bytes;
  if (!usable() || std::ssize(body) > limit_ / 2) return;
  // The folder may have been cleared away since it was checked.
  mkdir(folder_.c_str(), 0700);
  std::string partial = folder_ / concat(name_of(key), "-XXXXXX", kPartial);
  const int file = mkostemps(partial.data(), kPartial.size(), O_CLOEXEC);
  const bool written =
      file >= 0 && write_all(file, concat(kFormat, digest(body))) && write_all(file, body) &&
      rename(partial.c_str(), (folder_ / concat(name_of(key), kEntry)).c_str()) == 0;
  if (!written) warn(concat("cannot be written to (", std::strerror(errno), ")"));
  if (file < 0) return;
  if (!written) unlink(partial.c_str());
  close(file);
  allowance_ -= std::ssize(body);
  if (allowance_ < 0) evict();
}

// Measuring the folder is slow, so this leaves room for many more entries.
void DiskCache::evict() {
  allowance_ = limit_ / 8;
  std::vector<std::tuple<int64_t, int64_t, fs::path>> entries;
  int64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator item(folder_, error), end; !error && item != end;
       item.increment(error)) {
    struct stat status{};
    if (lstat(item->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    if (is_ours(item->path(), kPartial) && time(nullptr) - status.st_mtime > 3600)
      unlink(item->path().c_str());
    if (!is_ours(item->path(), kEntry)) continue;
    entries.emplace_back(status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec,
                         status.st_size, item->path());
    total += status.st_size;
  }
  std::ranges::sort(entries);
  for (const auto& [used, size, path] : entries) {
    if (total <= limit_ - limit_ / 8) break;
    unlink(path.c_str());
    total -= size;
  }
}

void DiskCache::warn(const std::string& problem) {
  if (warned_.exchange(true)) return;
  std::cerr << concat(
      "Systole: the program cache ", folder_, " ", problem,
      ". That costs only compile time. TORCH_TPU_CACHE_DIR chooses another folder.\n");
}

}  // namespace systole::compile
