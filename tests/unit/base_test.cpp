#include <doctest/doctest.h>

#include <thread>

#include "base/memo.h"
#include "base/signal.h"

namespace systole {
namespace {

constexpr int64_t kBudget = 1 << 20, kEntryBytes = 60 << 10;
const Memos::Kind<int> kNumbers(kBudget, [](const int& /*number*/) { return kEntryBytes; });

TEST_CASE("a memo stays within its budget, and keeps what is used") {
  Memo memo(kBudget);
  const auto hot = CacheKey::of(-1);
  memo.add(hot.view(), std::make_shared<int>(), kEntryBytes);
  const auto value = std::make_shared<int>();
  for (int i = 0; i < 100; ++i) {
    memo.add(CacheKey::of(i).view(), value, kEntryBytes);
    REQUIRE(memo.find(hot.view()));
    REQUIRE(value.use_count() * kEntryBytes <= kBudget);
  }
  CHECK(memo.find(CacheKey::of(99).view()));
  CHECK_FALSE(memo.find(CacheKey::of(0).view()));
}

TEST_CASE("memos make a value once, until they are cleared") {
  Memos memos;
  int made = 0;
  const auto get = [&] {
    return *memos.get(kNumbers, CacheKey::of(7), [&] { return std::make_shared<int>(++made); });
  };
  CHECK(get() == 1);
  CHECK(get() == 1);
  memos.clear();
  CHECK(get() == 2);
}

TEST_CASE("threads share memos") {
  Memos memos;
  std::atomic<int> wrong = 0;
  const auto work = [&] {
    for (int i = 0; i < 2000; ++i) {
      const int key = i * 7 % 40;
      if (*memos.get(kNumbers, CacheKey::of(key), [&] { return std::make_shared<int>(key); }) !=
          key)
        ++wrong;
    }
  };
  {
    const std::jthread first(work), second(work);
  }
  CHECK(wrong == 0);
}

TEST_CASE("a key tells where a type ends") {
  const auto a = CacheKey::of(Type{f32, {2, 3}}, 4), b = CacheKey::of(Type{f32, {2}}, 3, 4);
  CHECK_FALSE(KeyEqual()(a.view(), b.view()));
}

TEST_CASE("a wait for a signal lets others have the lock") {
  std::mutex mutex;
  Signal signal;
  Lock lock(mutex);
  const std::jthread other([&] {
    const Lock own(mutex);
    signal.set();
  });
  {
    const Unlocked unlocked(lock);
    signal.wait();
  }
  CHECK(lock.owns_lock());
  CHECK(signal.is_set());
}

}  // namespace
}  // namespace systole
