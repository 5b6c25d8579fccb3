#pragma once

#include "distributed/transport.h"

namespace systole::distributed {

// The c10d backend "tpu_dist" of one group. The watchdog ends with it if it `is_world`.
c10::intrusive_ptr<c10d::Backend> make_backend(Membership membership,
                                               std::unique_ptr<Transport> transport,
                                               Duration timeout, bool is_world);

std::unique_ptr<KeyValueStore> adapt_store(c10::intrusive_ptr<c10d::Store> store);

}  // namespace systole::distributed
