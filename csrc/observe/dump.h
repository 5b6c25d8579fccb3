#pragma once

#include <string>

namespace systole::observe {

// From now on each new program's text is written to this folder; to none if it is empty.
void dump_programs_to(std::string folder);

}  // namespace systole::observe
