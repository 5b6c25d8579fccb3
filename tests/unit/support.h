#pragma once

#include <doctest/doctest.h>

#include "execute/runtime.h"
#include "fake_plugin.h"
#include "hlo/reduction.h"

namespace systole::test {

using namespace trace;
using execute::DeviceLock;

inline const Op& some_op() {
  static const Op op("some op");
  return op;
}

inline TapeSettings settings_with(const pjrt::Options& options = {}, bool dynamic_shapes = false) {
  return {CompileSettings::of(target::named("tpu"), options), dynamic_shapes};
}

// A formula of one array.
template <class Formula>
hlo::FragmentPtr fragment_of(const Type& type, const Formula& formula) {
  hlo::FragmentBuilder builder;
  return builder.finish({formula(builder.array(type))}).fragment;
}

inline hlo::Value negated(const hlo::Value& x) { return -x; }
inline hlo::Value sine(const hlo::Value& x) { return hlo::sin(x); }

inline ArrayPtr new_array(const Type& type) {
  return std::make_shared<Array>(std::make_shared<Type>(type));
}

inline Slot record(Tape& tape, const hlo::FragmentPtr& fragment, Slot operand) {
  return tape.record(some_op(), fragment, {&operand, 1}, {}, hlo::Precision::highest);
}

inline bool mentions(const std::string& text, const std::string& word) {
  return text.find(word) != std::string::npos;
}

// A runtime of its own on the fake plugin.
struct OnFakePlugin {
  OnFakePlugin() { fake_plugin::reset(); }
  ~OnFakePlugin() {
    fake_plugin::behave({});
    runtime.shut_down();
  }

  ArrayPtr upload(const std::vector<float>& values = {1, 2}) {
    return device.upload(std::make_shared<Type>(Type{f32, {std::ssize(values)}}), values.data());
  }
  std::vector<float> download(const ArrayPtr& array) {
    std::vector<float> values(array->type->numel());
    device.download(array, {values.data()});
    return values;
  }
  ArrayPtr call(const hlo::FragmentPtr& fragment, const ArrayPtr& x, bool in_place = false,
                const TapeSettings& settings = settings_with()) {
    const execute::Recording recording(device, settings);
    const Slot operand = recording.tape().use(x);
    const Slot result = recording.record(some_op(), fragment, {&operand, 1});
    if (in_place) recording.tape().overwrite(*x, result);
    return recording.tape().array(result);
  }
  template <class Formula>
  ArrayPtr apply(const Formula& formula, const ArrayPtr& x, bool in_place = false) {
    return call(fragment_of(*x->type, formula), x, in_place);
  }
  // Its result is `x`, with a check whose outcome the fake plugin decides.
  ArrayPtr checked(const ArrayPtr& x) {
    hlo::FragmentBuilder builder;
    const hlo::Value value = builder.array(*x->type);
    builder.check(value < 0, value.to(i32), {ErrorKind::index, "index {} is bad"});
    return call(builder.finish({value}).fragment, x);
  }

  execute::Runtime runtime{
      {.library = fake_plugin::kLibrary, .device_count = 1, .compile_threads = 4}};
  execute::Device& device = runtime.device(0);
};

}  // namespace systole::test
