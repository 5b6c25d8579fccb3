#pragma once

#include "trace/capture.h"

namespace systole::lowering {
class Forms;
}

// Branches and loops around captured functions, each as one fragment.
namespace systole::trace {

// A function with all that a call of it takes but its arguments.
struct Closure {
  // It takes the arguments that are listed here and then the constants. Arrays with no elements are
  // not among its results.
  hlo::FragmentPtr fragment;
  std::vector<int> arguments;
  std::vector<ArrayPtr> constants;
  std::vector<int32_t> words;
  std::vector<RandomWord> random_words;
  // Of all its results.
  std::vector<Type> results;
};

using Types = std::vector<Type>;

// The values of a captured tape as a function of its first `argument_count` inputs. A result with
// no elements has no slot.
Closure closure_of(const Capture& capture, size_t argument_count, std::span<const Slot> slots,
                   Types results);

// The first argument is the condition. The branches take it too.
Closure cond(const Types& arguments, const Closure& if_true, const Closure& if_false);
// The first arguments are the state, which `body` returns. A failed check ends the loop.
Closure while_loop(const Types& arguments, const Closure& test, const Closure& body);
// Takes `carried` arrays of state, `sliced` sequences, and any others. `body` gets an element of
// each sequence. It returns the state, and then an element of each sequence that the scan returns.
Closure scan(const Types& arguments, size_t carried, size_t sliced, bool reverse,
             const Closure& body, const lowering::Forms& forms);

}  // namespace systole::trace
