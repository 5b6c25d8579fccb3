#include "distributed/startup.h"

#include "execute/runtime.h"

namespace systole::distributed {
namespace {

CollectiveCallPtr step(const Membership& world, int64_t number, const char* description,
                       Duration timeout) {
  const auto channel = std::make_shared<Channel>(world.group, world.group + " at its start",
                                                 "of the job's start", world.ranks);
  return std::make_shared<CollectiveCall>(channel, Arrival{channel->key, number, description},
                                          timeout);
}

}  // namespace

void open_together(const Membership& world, Duration timeout) {
  const CollectiveCallPtr call = step(world, 1, "opening the TPU", timeout);
  const pjrt::CompletionPtr opening = execute::Runtime::start_opening();
  world.watchdog->watch(call);
  opening->on_set([opening, call, watchdog = world.watchdog] {
    opening->error ? watchdog->fail(call->channel->group, opening->error->what())
                   : watchdog->finish(call);
  });
  call->wait();
  execute::Runtime::get();
}

void wait_for_chips(const Membership& world, Duration timeout) {
  const CollectiveCallPtr call = step(world, 2, "the exchange of the chips' ids", timeout);
  world.watchdog->roll_call(call, /*is_rendezvous=*/false);
  call->wait();
}

}  // namespace systole::distributed
