#include "execute/waits.h"

namespace systole::execute {

void Waits::wait(Lock& lock, Signal& signal) {
  while (!signal.is_set()) {
    raise_if_given_up();
    const auto sleeper = std::make_shared<Signal>();
    signal.on_set([sleeper] { sleeper->set(); });
    std::erase_if(sleepers_, [](const std::weak_ptr<Signal>& old) { return old.expired(); });
    sleepers_.push_back(sleeper);
    const Unlocked unlocked(lock);
    sleeper->wait();
  }
}

void Waits::give_up(const Error& error) {
  if (!given_up_) given_up_ = error;
  for (const std::weak_ptr<Signal>& weak : sleepers_) {
    if (const SignalPtr sleeper = weak.lock()) sleeper->set();
  }
}

}  // namespace systole::execute
