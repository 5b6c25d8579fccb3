#include <future>

#include "execute/savepoint.h"
#include "observe/metrics.h"
#include "support.h"

namespace systole::test {
namespace {

using execute::Savepoint;
using fake_plugin::behave, fake_plugin::launches;

bool donates(const std::string& program) { return mentions(program, "tf.aliasing_output"); }

TEST_CASE_FIXTURE(OnFakePlugin, "ops wait for a read, and then run as one program") {
  const ArrayPtr x = upload({3, 4});
  const ArrayPtr y = apply(sine, apply(negated, x));
  CHECK(download(x) == std::vector<float>{3, 4});
  CHECK(launches().empty());
  download(y);
  REQUIRE(launches().size() == 1);
  CHECK(mentions(launches()[0], "stablehlo.negate"));
  CHECK(mentions(launches()[0], "stablehlo.sine"));
}

TEST_CASE_FIXTURE(OnFakePlugin, "a tape that comes again is not compiled again") {
  const int64_t before = observe::metrics().compiles;
  for (int i = 0; i < 3; ++i) download(apply(negated, upload()));
  CHECK(launches().size() == 3);
  CHECK(observe::metrics().compiles == before + 1);
}

TEST_CASE_FIXTURE(OnFakePlugin, "ops under other options never share a program") {
  const ArrayPtr x = apply(negated, upload());
  download(call(fragment_of(*x->type, sine), x, false, settings_with({{"an option", true}})));
  CHECK(launches().size() == 2);
}

TEST_CASE_FIXTURE(OnFakePlugin, "a size that varies is padded, and then needs no new program") {
  const auto run = [&](int64_t size) {
    const ArrayPtr x = upload(std::vector<float>(size, 1));
    const auto settings = settings_with({}, /*dynamic_shapes=*/true);
    CHECK(std::ssize(download(call(fragment_of(*x->type, negated), x, false, settings))) == size);
    CHECK(download(x) == std::vector<float>(size, 1));
  };
  for (int64_t size : {37, 41, 45}) run(size);
  CHECK(launches()[0] != launches()[1]);
  CHECK(launches()[1] == launches()[2]);
}

TEST_CASE_FIXTURE(OnFakePlugin, "an op that does not compile fails only what depends on it") {
  behave({.refuses = "stablehlo.sine"});
  const ArrayPtr before = apply(negated, upload()), bad = apply(sine, before),
                 after = apply(negated, bad);
  CHECK_NOTHROW(download(before));
  CHECK_THROWS_WITH(download(after), "the compiler refused (in some op on tpu)");
  CHECK_NOTHROW(device.synchronize());
}

TEST_CASE_FIXTURE(OnFakePlugin, "a launch that fails is raised by a wait, and by its results") {
  behave({.crashes_on = "stablehlo.sine"});
  const ArrayPtr bad = apply(sine, upload());
  CHECK_THROWS_WITH(device.synchronize(), doctest::Contains("the chip crashed"));
  CHECK_NOTHROW(device.synchronize());
  CHECK_THROWS_WITH(download(apply(negated, bad)), doctest::Contains("the chip crashed"));
}

TEST_CASE_FIXTURE(OnFakePlugin, "a failed check travels with its value, across programs") {
  behave({.check_result = 9});
  const ArrayPtr x = upload(), bad = checked(x), good = apply(negated, x);
  device.flush(Cut::op);
  const ArrayPtr later = apply(sine, bad);
  CHECK_NOTHROW(download(good));
  CHECK_THROWS_WITH(download(later), "index 9 is bad (in some op on tpu)");
}

TEST_CASE_FIXTURE(OnFakePlugin,
                  "cuts return while launches are held, until the host is far ahead") {
  const ArrayPtr x = upload();
  const hlo::FragmentPtr negate = fragment_of(*x->type, negated);
  const auto cut_often = [&](int count) {
    for (int i = 0; i < count; ++i) {
      const ArrayPtr y = call(negate, x);
      device.flush(Cut::read);
    }
  };
  download(call(negate, x));
  fake_plugin::reset();
  behave({.holds_launches = true});
  cut_often(40);
  auto producer = std::async(std::launch::async, cut_often, 200);
  const auto queued = [&] { return DeviceLock(device).queue().jobs().size(); };
  while (launches().size() < 24 || queued() < 45) std::this_thread::yield();
  CHECK(launches().size() == 24);
  CHECK(queued() < 70);
  behave({});
  producer.get();
  device.synchronize();
  CHECK(launches().size() == 240);
}

TEST_CASE_FIXTURE(OnFakePlugin, "a download that does not block ends with its event") {
  behave({.holds_launches = true});
  const ArrayPtr y = apply(negated, upload());
  std::vector<float> values{7, 7};
  device.start_download(y, {values.data()});
  const execute::Milestone copied = device.milestone();
  CHECK_FALSE(device.has_passed(copied));
  behave({});
  device.wait_for(copied);
  CHECK(values == std::vector<float>{0, 0});
}

TEST_CASE_FIXTURE(OnFakePlugin, "work that is queued at exit still runs for a later read") {
  const ArrayPtr x = apply(negated, upload());
  device.flush(Cut::op);
  const ArrayPtr y = apply(sine, x);
  device.flush(Cut::op);
  runtime.shut_down();
  CHECK_NOTHROW(download(y));
  CHECK(launches().size() == 2);
}

TEST_CASE_FIXTURE(OnFakePlugin, "giving up ends a wait for a launch that never finishes") {
  behave({.holds_launches = true});
  const ArrayPtr y = apply(negated, upload());
  device.flush(Cut::op);
  auto reader = std::async(std::launch::async, [&] { download(y); });
  DeviceLock(device).waits().give_up({ErrorKind::runtime, "a rank has gone"});
  CHECK_THROWS_WITH(reader.get(), "a rank has gone");
}

TEST_CASE_FIXTURE(OnFakePlugin, "an optimizer's step waits for its end, and then runs in place") {
  ArrayPtr weight = upload();
  Savepoint savepoint(device, Savepoint::Phase::optimizer, {weight});
  weight = apply(negated, weight, true);
  device.flush(Cut::op);
  savepoint.validate();
  CHECK(launches().empty());
  savepoint.commit();
  device.synchronize();
  REQUIRE(launches().size() == 1);
  CHECK(donates(launches()[0]));
}

TEST_CASE_FIXTURE(OnFakePlugin, "a step that fails keeps its weights") {
  ArrayPtr weight = upload({5, 6});
  const Array* const old = weight.get();
  Savepoint savepoint(device, Savepoint::Phase::optimizer, {weight});
  behave({.refuses = "stablehlo.negate"});
  weight = apply(negated, weight, true);
  CHECK_THROWS_WITH(savepoint.validate(), doctest::Contains("the compiler refused"));
  weight = savepoint.saved(old);
  savepoint.abandon();
  REQUIRE(weight);
  CHECK(download(weight) == std::vector<float>{5, 6});
}

TEST_CASE_FIXTURE(OnFakePlugin, "a step is skipped if a launch before it fails after its end") {
  const auto step = [&](ArrayPtr& weight) {
    const ArrayPtr gradient = apply(sine, upload());
    device.flush(Cut::backward);
    Savepoint savepoint(device, Savepoint::Phase::optimizer, {weight});
    hlo::FragmentBuilder builder;
    const hlo::Value old = builder.array(*weight->type);
    const auto update = builder.finish({old - builder.array(*weight->type)}).fragment;
    {
      const execute::Recording recording(device, settings_with());
      Tape& tape = recording.tape();
      const Slot slot =
          recording.record(some_op(), update, std::array{tape.use(weight), tape.use(gradient)});
      tape.overwrite(*weight, slot);
      weight = tape.array(slot);
    }
    savepoint.validate();
    savepoint.commit();
  };
  ArrayPtr other = upload(), weight = upload({5, 6});
  step(other);
  device.synchronize();
  behave({.holds_launches = true, .crashes_on = "stablehlo.sine"});
  step(weight);
  behave({.crashes_on = "stablehlo.sine"});
  CHECK_THROWS_WITH(device.synchronize(), doctest::Contains("the chip crashed"));
  CHECK(download(weight) == std::vector<float>{5, 6});
}

TEST_CASE_FIXTURE(OnFakePlugin, "threads share a device, and each gets its own failures") {
  behave({.refuses = "stablehlo.sine"});
  constexpr int kRounds = 100;
  const auto failures_of = [&](int64_t thread) {
    context.thread = {thread};
    const auto settings = settings_with({{"thread", thread % 2}}, /*dynamic_shapes=*/true);
    int failures = 0;
    for (int i = 0; i < kRounds; ++i) {
      ArrayPtr x = upload(std::vector<float>(2 + i % 5));
      for (int k = 0; k < 3; ++k) x = call(fragment_of(*x->type, negated), x, true, settings);
      if (thread == 1) x = apply(sine, x);
      try {
        if (i % 2 == 0) download(x);
        device.synchronize();
      } catch (const Error&) {
        ++failures;
      }
    }
    return failures;
  };
  std::vector<std::future<int>> threads;
  for (int64_t thread : {1, 2, 3, 4})
    threads.push_back(std::async(std::launch::async, failures_of, thread));
  for (size_t i = 0; i < threads.size(); ++i) CHECK(threads[i].get() == (i == 0 ? kRounds : 0));
}

}  // namespace
}  // namespace systole::test
