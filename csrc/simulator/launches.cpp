// Execute checks a launch and gives it its HBM. The device's lane runs it later.
#include <algorithm>
#include <span>

#include "base/error.h"
#include "simulator/calls.h"
#include "simulator/control.h"
#include "simulator/slice.h"

namespace systole::simulator {
namespace {

struct Launch {
  PJRT_Device* device;
  std::shared_ptr<Program> program;
  int id;
  // The arguments that it must not take over.
  Dims kept;
  Status failure;
  std::vector<ArrayPtr> arguments, results;
  std::vector<SignalPtr> reads_of_donors;
  Charge scratch;
  SignalPtr done = std::make_shared<Signal>();
  Clock::time_point queued = Clock::now();
};

void compute(const Launch& launch) {
  const std::shared_ptr<Program> program =
      meet_chips(launch.program, launch.device->description.id, launch.id);
  std::vector<PJRT_Buffer*> inner_arguments, inner_results(launch.results.size());
  for (const ArrayPtr& argument : launch.arguments) inner_arguments.push_back(argument->inner);
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .launch_id = launch.id,
                              .non_donatable_input_indices = launch.kept.data(),
                              .num_non_donatable_input_indices = launch.kept.size()};
  PJRT_Buffer* const* argument_list = inner_arguments.data();
  PJRT_Buffer** result_list = inner_results.data();
  PJRT_Event* inner_done = nullptr;
  CPU_CALL(LoadedExecutable_Execute, .executable = program->inner_loaded, .options = &options,
           .argument_lists = &argument_list, .num_devices = 1, .num_args = inner_arguments.size(),
           .output_lists = &result_list, .device_complete_events = &inner_done,
           .execute_device = launch.device->inner);
  for (size_t i = 0; i < inner_results.size(); ++i) launch.results[i]->inner = inner_results[i];
  cpu::await(inner_done);
}

// A chip's arithmetic takes nothing from the host's cores, and so a benchmark may leave it out.
void compute_or_repeat(Launch& launch) {
  if (!control::repeats_results()) return compute(launch);
  std::unique_lock lock(ownership);
  std::vector<ArrayPtr>& first = launch.program->first_results[launch.device];
  lock.unlock();
  for (size_t i = 0; i < first.size(); ++i) {
    launch.results[i]->repeated = first[i];
    launch.results[i]->inner = first[i]->inner;
  }
  if (!first.empty()) return;
  launch.kept = range(std::ssize(launch.arguments));
  compute(launch);
  first = launch.results;
}

// A launch starts when the one before it was due to end, so that oversleeping does not add up.
void run(Launch& launch, const control::Delay& delay) {
  PJRT_Device& device = *launch.device;
  Clock::time_point start = std::max(launch.queued, device.idle_since);
  Status status = launch.failure;
  for (const ArrayPtr& argument : launch.arguments) {
    const Signal::End& end = argument->ready->wait();
    start = std::max(start, end.time);
    if (!status) status = end.status;
  }
  for (const SignalPtr& read : launch.reads_of_donors) start = std::max(start, read->wait().time);
  if (!status) status = status_of([&] { compute_or_repeat(launch); });
  // With no delay, it takes as long as its arithmetic.
  const Clock::duration busy = delay.length.count() > 0 ? delay.length : Clock::now() - start;
  device.idle_since = delay.sit_out(start + busy - delay.length);
  const SignalPtr done = launch.done;
  // Whoever sees it end finds its memory free.
  launch = {.done = nullptr};
  control::launch_ended(std::min(busy, device.idle_since - start));
  done->set(status, device.idle_since);
}

void take_arguments(Launch& launch, std::span<PJRT_Buffer* const> buffers) {
  const std::vector<Type>& parameters = launch.program->signature.parameters;
  require(buffers.size() == parameters.size(), "the program takes ", parameters.size(),
          " arguments, and got ", buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const ArrayPtr& array = launch.arguments.emplace_back(buffers[i]->live());
    require(array->type == parameters[i], "argument ", i, " is ", array->type,
            ", but the program takes ", parameters[i]);
    require(array->device == launch.device, "argument ", i, " is on another device");
  }
}

}  // namespace

void execute(PJRT_LoadedExecutable_Execute_Args& args, const Status& late) {
  require(args.num_devices == 1 && args.execute_device != nullptr, "a launch names one device");
  PJRT_Device& device = *args.execute_device;
  Program& program = *args.executable->program;
  const Signature& signature = program.signature;
  const std::span buffers(args.argument_lists[0], args.num_args);
  const int64_t* kept = args.options->non_donatable_input_indices;
  Launch launch{&device, args.executable->program, args.options->launch_id,
                Dims(kept, kept + args.options->num_non_donatable_input_indices), late};

  const std::lock_guard lock(ownership);
  take_arguments(launch, buffers);
  if (!program.code.contains(&device))
    program.code.emplace(&device, charge(device, program.code_bytes, "a program's code"));
  std::vector<PJRT_Buffer*> donated;
  for (size_t i = 0; i < signature.results.size(); ++i) {
    const std::optional<size_t> donor = signature.donors[i];
    Charge memory;
    if (donor && !contains(launch.kept, static_cast<int64_t>(*donor))) {
      require(std::ranges::count(buffers, buffers[*donor]) == 1, "argument ", *donor,
              " is donated, and also passed as another");
      memory = donated.emplace_back(buffers[*donor])->array->memory;
    } else {
      memory = charge(device, tiled_bytes(signature.results[i]), "a result");
    }
    launch.results.push_back(
        std::make_shared<Array>(&device, signature.results[i], memory, launch.done));
  }
  launch.scratch = charge(device, program.scratch_bytes, "a program's scratch");

  // Nothing fails from here on, so a launch that is refused consumes no donor.
  for (PJRT_Buffer* buffer : donated) {
    std::ranges::copy(buffer->array->reads, std::back_inserter(launch.reads_of_donors));
    buffer->array = nullptr;
  }
  for (size_t i = 0; i < launch.results.size(); ++i)
    args.output_lists[0][i] = new PJRT_Buffer{launch.results[i]};
  if (args.device_complete_events != nullptr)
    args.device_complete_events[0] = new PJRT_Event{launch.done};
  control::launch_began();
  device.launches.push([launch = std::move(launch), delay = control::Delay("launch")]() mutable {
    run(launch, delay);
  });
}

}  // namespace systole::simulator
