#include "compile/compiler.h"

#include <malloc.h>

#include <algorithm>
#include <thread>

#include "observe/listener.h"

namespace systole::compile {
namespace {

bool is_small(const Tape& tape, const target::Target& target) {
  return std::ranges::all_of(tape.nodes(), [&](const Node& node) {
    return std::ranges::all_of(node.fragment->function.types, [&](const Type& type) {
      return type.bytes() <= target.most_small_bytes;
    });
  });
}

// They replace the target's usual ones, but the user's own choice of an option stands.
void add_small_program_options(pjrt::Options& options, const target::Target& target) {
  for (const auto& [name, value] : target.small_program_options) {
    const auto usual = target.options.find(name);
    const auto chosen = options.emplace(name, value).first;
    if (usual != target.options.end() && *usual == *chosen) chosen->second = value;
  }
}

}  // namespace

std::string cache_key(const std::string& identity, const std::string& text,
                      const pjrt::Options& options) {
  const std::string settings = pjrt::compile_options(options);
  const auto* const shape = options.contains(pjrt::kSliceShape)
                                ? std::get_if<std::string>(&options.at(pjrt::kSliceShape))
                                : nullptr;
  return concat(identity, shape != nullptr ? *shape + '\n' : "", settings.size(), ' ', settings,
                text);
}

Compiler::Compiler(const pjrt::Client& client, const target::Target& runs_on,
                   const std::string& library, const std::string& cache_folder, int64_t cache_limit,
                   int most_threads)
    : client_(client),
      runs_on_(runs_on),
      disk_(cache_folder, cache_limit),
      identity_(runs_on.cache_identity(client, library)),
      most_threads_(most_threads) {}

void Compiler::start(Order order) {
  const Lock lock(mutex_);
  unfinished_.push_back(order.program);
  tasks_.push_back({std::move(order)});
  add_threads(lock);
}

void Compiler::add_threads(const Lock& /*lock*/) {
  is_paused_ = false;
  while (threads_ < std::min<int64_t>(most_threads_, std::ssize(unfinished_))) {
    try {
      std::thread(&Compiler::work, this).detach();
    } catch (const std::system_error&) {
      if (threads_ > 0) return;
      throw;
    }
    if (threads_++ == 0) idle_ = std::make_shared<Signal>();
  }
}

void Compiler::work() {
  Lock lock(mutex_);
  while (!tasks_.empty() && !is_paused_) {
    std::optional<Task> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    if (carry_out(*task)) task.reset();
    lock.lock();
    if (task) tasks_.push_back(std::move(*task));
  }
  if (--threads_ > 0) return;
  const SignalPtr idle = idle_;
  lock.unlock();
  idle->set();
}

bool Compiler::carry_out(Task& task) {
  Program& program = *task.order.program;
  const auto start = std::chrono::steady_clock::now();
  Origin origin = Origin::compiler;
  try {
    const bool was_put_off = task.source.has_value();
    if (!was_put_off) print(task);
    if (!task.order.only_prints) origin = build(task, was_put_off);
    if (origin == Origin::not_yet) return false;
    if (program.executable) program.footprint = program.executable.executable().footprint();
  } catch (const Error& error) {
    // Not every plugin reports a footprint.
    if (!program.executable) program.error = error;
  } catch (const std::exception& error) {
    program.error = Error(ErrorKind::runtime, error.what());
  }
  const int64_t code = program.footprint.code;
  *code_bytes_ += code;
  program.code_receipt = {nullptr, [total = code_bytes_, code](void*) { *total -= code; }};
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (!task.order.only_prints) {
    notify(&observe::Listener::compiled,
           observe::Compiled{program.id, origin == Origin::disk, time.count()});
  }
  // What a long compile or evicted programs freed lies in other threads' arenas, where it would
  // stay resident.
  if (time.count() > 0.25 || program.id.value % 128 == 0) malloc_trim(0);
  const Lock lock(mutex_);
  std::erase(unfinished_, task.order.program);
  program.compiled.set();
  return true;
}

void Compiler::print(Task& task) const {
  const Program& program = *task.order.program;
  const Tape& tape = *task.order.outline;
  const Rendezvous* rendezvous = tape.rendezvous().get();
  task.source = source_of(tape, program.scalars);
  task.options = tape.settings().compile->options;
  if (const target::Target& target = tape.settings().compile->lowered_for; is_small(tape, target))
    add_small_program_options(task.options, target);
  if (rendezvous != nullptr) {
    const ChipAssignment& chips = *rendezvous->chips;
    task.options.insert(chips.options.begin(), chips.options.end());
    if (rendezvous->scope != Rendezvous::Scope::collective)
      task.options.insert(chips.overlap_options.begin(), chips.overlap_options.end());
  }
  // One more argument may hold the scalars.
  if (std::ssize(tape.input_types()) >= tape.settings().compile->lowered_for.most_plain_arguments)
    task.options[pjrt::kTupledArguments] = true;
  notify(&observe::Listener::compiling, program.id, *task.source, task.options);

  if (task.order.local_options != nullptr) task.options = *task.order.local_options;
  // With no peers, the program runs on this chip alone, with stand-ins for its collectives.
  if (rendezvous != nullptr && rendezvous->chips->absent && !task.order.only_prints) {
    task.source = source_of(tape, program.scalars, /*has_peers=*/false);
    task.options.erase(pjrt::kChips);
  }
}

Compiler::Origin Compiler::build(const Task& task, bool waits) {
  Program& program = *task.order.program;
  const Source& source = *task.source;
  const std::string key = disk_.usable() ? cache_key(identity_, source.plain(), task.options) : "";
  // Nobody writes an entry in place, so the claim is only needed after a miss.
  if (load(program, key)) return Origin::disk;
  // A host's ranks need the same programs at the same time, and so share out the work.
  const DiskCache::Claim claim(disk_, key, waits);
  if (claim.is_anothers()) return Origin::not_yet;
  if (load(program, key)) return Origin::disk;
  program.executable = client_.compile(
      runs_on_.facts.runs_mosaic ? source.located() : source.with_stand_ins(), task.options);
  try {
    if (disk_.usable()) disk_.store(key, program.executable.executable().serialize());
  } catch (const Error& error) {
    disk_.warn(concat("cannot keep a program of this plugin (", error.what(), ")"));
  }
  return Origin::compiler;
}

bool Compiler::load(Program& program, const std::string& key) {
  const std::optional<std::string> bytes = disk_.load(key);
  try {
    if (bytes) program.executable = client_.deserialize(*bytes);
  } catch (const Error& error) {
    disk_.warn(concat("has an entry that the plugin refuses (", error.what(), ")"));
  }
  return static_cast<bool>(program.executable);
}

void Compiler::wait() {
  Lock lock(mutex_);
  const std::vector<ProgramPtr> programs = is_paused_ ? std::vector<ProgramPtr>() : unfinished_;
  lock.unlock();
  for (const ProgramPtr& program : programs) program->compiled.wait();
}

bool Compiler::busy() {
  const Lock lock(mutex_);
  return !unfinished_.empty();
}

void Compiler::pause() {
  Lock lock(mutex_);
  is_paused_ = true;
  const SignalPtr idle = idle_;
  lock.unlock();
  if (idle) idle->wait();
}

void Compiler::resume() { add_threads(Lock(mutex_)); }

}  // namespace systole::compile
