#pragma once

namespace systole::aten {

void register_foreach();

}  // namespace systole::aten
