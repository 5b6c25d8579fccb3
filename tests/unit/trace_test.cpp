#include <thread>

#include "support.h"
#include "trace/division.h"

namespace systole::test {
namespace {

const Type kVector{f32, {2}};

struct OnTape {
  OnTape() { tape.set_settings(settings_with()); }
  Tape tape;
  ArrayPtr input = new_array(kVector);
  hlo::FragmentPtr negate = fragment_of(kVector, negated);
};

TEST_CASE_FIXTURE(OnTape, "only what is still held becomes an output") {
  const Slot first = record(tape, negate, tape.use(input));
  tape.array(first);
  const ArrayPtr kept = tape.array(record(tape, negate, first));
  tape.seal();
  REQUIRE(tape.outputs().size() == 1);
  CHECK(tape.result(tape.outputs()[0]) == kept);
}

TEST_CASE_FIXTURE(OnTape, "an overwritten input is donated if only earlier tapes hold it") {
  const auto update = [&](Tape& on) {
    on.set_settings(settings_with());
    const Slot slot = record(on, negate, on.use(input));
    on.overwrite(*input, slot);
    return on.array(slot);
  };
  const ArrayPtr first = update(tape);
  tape.seal();
  CHECK(tape.outputs()[0].donor == Tape::kNoDonor);
  Tape later;
  const ArrayPtr second = update(later);
  input = nullptr;
  later.seal();
  CHECK(later.outputs()[0].donor == 0);
  CHECK_FALSE(KeyEqual()(tape.key().view(), later.key().view()));
}

TEST_CASE_FIXTURE(OnTape,
                  "halves keep and donate what the whole would have, whoever holds it now") {
  const Slot first = record(tape, negate, tape.use(input));
  tape.overwrite(*input, first);
  const Slot second = record(tape, negate, first);
  tape.overwrite(*tape.array(first), second);
  ArrayPtr result = tape.array(second);
  input = nullptr;
  tape.seal();
  Tape open;
  const Slot place = open.use(result);
  const auto halves = tape.halve();
  CHECK(open.use(std::exchange(result, nullptr)) == place);
  for (const auto& half : halves) {
    REQUIRE(half->outputs().size() == 1);
    CHECK(half->outputs()[0].donor == 0);
  }
}

TEST_CASE_FIXTURE(OnTape, "an input that no node reads is dropped") {
  tape.use(new_array({f32, {5}}));
  record(tape, negate, tape.use(input));
  tape.order_inputs();
  REQUIRE(tape.inputs().size() == 1);
  CHECK(tape.inputs()[0] == input);
  CHECK(tape.operands(tape.nodes()[0])[0] == ~0);
}

TEST_CASE_FIXTURE(OnTape, "options are in the key, but not in the fingerprint") {
  record(tape, negate, tape.use(input));
  tape.seal();
  Tape other;
  other.set_settings(settings_with({{"an option", true}}));
  record(other, negate, other.use(input));
  other.seal();
  CHECK_FALSE(KeyEqual()(tape.key().view(), other.key().view()));
  CHECK(tape.fingerprint() == other.fingerprint());
}

TEST_CASE_FIXTURE(OnTape, "layers that repeat share a program") {
  constexpr int kLayers = 12, kOpsPerLayer = 40;
  Slot slot = tape.use(input);
  for (int i = 0; i < kLayers * kOpsPerLayer; ++i) {
    const auto shift = [&](const hlo::Value& x) { return x + (1 + i % kOpsPerLayer); };
    slot = record(tape, fragment_of(kVector, shift), slot);
  }
  const ArrayPtr result = tape.array(slot);
  Memos memos;
  const auto parts = tape.divide(division_of(tape, Cut::read, memos)->parts);
  std::set<uint64_t> programs;
  size_t nodes = 0;
  for (const auto& part : parts) {
    part->seal();
    programs.insert(part->fingerprint());
    nodes += part->nodes().size();
  }
  CHECK(nodes == kLayers * kOpsPerLayer);
  CHECK(parts.size() >= kLayers);
  CHECK(programs.size() <= 3);
}

TEST_CASE("a loop that nothing reads is always cut at the same op") {
  constexpr int kPeriod = 37;
  CutPolicy policy;
  std::set<int> places;
  for (int i = 0; i < 100'000; ++i) {
    if (!policy.observe(std::hash<std::string>()(std::to_string(i % kPeriod)), 1)) continue;
    places.insert(i % kPeriod);
    policy = {};
  }
  CHECK(places.size() == 1);
}

TEST_CASE("a write heals the failure of the bytes that it covers") {
  const auto row = [](int64_t index, bool is_written) {
    return ViewSpan{std::make_shared<ViewShape>(Dims{4}, Dims{1}, 4, 32), 4 * index, is_written};
  };
  const auto written = [&](ErrorStatePtr array, ErrorStatePtr value) {
    auto state = std::make_shared<ErrorState>(
        ErrorState{.parents = {std::move(array), std::move(value)}, .view = row(1, true)});
    state->settle();
    return state;
  };
  const ErrorStatePtr spoiled =
      written(nullptr, failed_with(std::make_shared<Failure>(Error(ErrorKind::index, "bad"))));
  CHECK(spoiled->failures_in(row(0, false)).empty());
  CHECK(spoiled->failures_in(row(1, false)).size() == 1);
  CHECK(written(spoiled, nullptr)->passed());
}

TEST_CASE("a thread sees its own settings, whole, while others are published") {
  const ThreadId own{1}, other{2};
  const Settings debug{.mode = Mode::debug, .check_nan = true},
      strict{.mode = Mode::strict, .check_nan = false};
  publish_settings(debug, {{own, Settings()}});
  const std::jthread publisher([&](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i)
      publish_settings(i % 2 == 0 ? strict : debug, {{own, Settings()}});
  });
  for (int i = 0; i < 1000; ++i) {
    REQUIRE(load_settings(own).mode == Mode::fused);
    const Settings& seen = load_settings(other);
    REQUIRE(seen.mode == (seen.check_nan ? Mode::debug : Mode::strict));
  }
}

}  // namespace
}  // namespace systole::test
