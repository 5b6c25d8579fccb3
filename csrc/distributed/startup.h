#pragma once

#include "distributed/transport.h"

// The steps of making the world's group in which a rank waits for the others.
namespace systole::distributed {

// libtpu opens only once every process of the slice opens it.
void open_together(const Membership& world, Duration timeout);
// Returns once all ranks have put their chips in the Store.
void wait_for_chips(const Membership& world, Duration timeout);

}  // namespace systole::distributed
