#pragma once

#include "aten/dispatch/signature.h"

namespace systole::aten {

// All that follows from a call's key, so that recording the call needs no further thought.
struct Plan {
  struct Output {
    bool defined = false;
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    Dims sizes, strides;
    size_t bytes = 0;
    // Which of the fragment's results it is; -1 if it has no elements. The result is in memory
    // order for a new tensor, and in logical order for a destination.
    int result = -1;
  };
  struct Update {
    int operand, result;
  };

  // Why there is no lowering for these arguments, if there is none. They may be invalid.
  std::string refusal;
  // Whether that is a broken invariant, and so our bug if the arguments turn out to be valid.
  bool is_broken = false;
  hlo::FragmentPtr fragment;
  // The operand behind each of the fragment's arrays.
  std::vector<int> reads;
  std::vector<lowering::HostScalar> scalars;
  std::vector<lowering::Guard> guards;
  std::vector<Output> outputs;
  std::vector<Update> updates;
  bool is_random = false;
};

std::shared_ptr<const Plan> plan_for(const Call& call);

// Tests the plan's guards, and returns the words of its scalars.
c10::SmallVector<int32_t, 16> bind_scalars(const Plan& plan, const Call& call);

}  // namespace systole::aten
