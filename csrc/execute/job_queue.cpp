#include "execute/job_queue.h"

namespace systole::execute {
namespace {

// The host may be ahead by about 2,000 single ops, 64 other cuts, 128,000 nodes or 64 MB of
// uploads. Larger uploads count for less, so that a few batches of any size can wait.
constexpr int64_t kMostWeight = 2048, kWeightOfCut = 32, kNodesPerWeight = 64,
                  kBytesPerWeight = 32 << 10;

int64_t weight_of_bytes(int64_t bytes) {
  return std::min(bytes / kBytesPerWeight, kMostWeight / 4);
}

}  // namespace

bool Step::follow_writes(const Tape& tape) const {
  bool found = false;
  for (const Tape::Output& output : tape.outputs()) {
    const int old = tape.overwritten_by(output);
    if (old == Tape::kNoDonor || tape.inputs()[old]->step != id) continue;
    tape.result(output)->step = id;
    found = true;
  }
  return found;
}

bool Step::has_saved_donor_of(const Tape& tape) const {
  return std::ranges::any_of(tape.outputs(), [&](const Tape::Output& output) {
    return output.donor != Tape::kNoDonor && has_saved(*tape.inputs()[output.donor]);
  });
}

std::unique_ptr<Tape> JobQueue::blank_tape() {
  return spare_ ? std::move(spare_) : std::make_unique<Tape>();
}

void JobQueue::recycle(std::unique_ptr<Tape> tape) {
  if (!tape) return;
  tape->clear();
  spare_ = std::move(tape);
}

void JobQueue::add(std::unique_ptr<Tape> tape, Cut cut, Departures departures) {
  const auto saved_references = [&](const Array& array) {
    // A check in the same program would come too late to spare a gradient.
    return static_cast<int>(std::ranges::count_if(open_steps_, [&](const StepPtr& step) {
      return (step->phase == Step::Phase::optimizer || !tape->has_new_checks()) &&
             step->has_saved(array);
    }));
  };
  open_steps_.empty() ? tape->seal() : tape->seal(saved_references);
  if (!tape->has_work()) return recycle(std::move(tape));
  notify(&observe::Listener::queued, *tape);

  Job& job = jobs_.emplace_back(new_id(), std::move(tape));
  job.cut = cut;
  job.departures = departures;
  job.tensor_bytes = memory_.allocated();
  job.spare_bytes = memory_.limit() - job.tensor_bytes;
  add_weight(job, 1 + std::ssize(job.tape->nodes()) / kNodesPerWeight);
  for (const Tape::Output& output : job.tape->outputs()) job.tape->result(output)->job = job.id;
  if (job.tape->rendezvous()) last_collective_ = job.id;
  for (const StepPtr& step : open_steps_) {
    if (step->phase == Step::Phase::optimizer && step->follow_writes(*job.tape)) job.step = step;
  }
}

JobId JobQueue::add(Task task, int64_t host_bytes) {
  Job& job = jobs_.emplace_back(Job{.id = new_id(), .task = std::move(task)});
  add_weight(job, 1 + weight_of_bytes(host_bytes));
  return job.id;
}

void JobQueue::end_cut(Cut cut, int64_t upload_bytes) {
  if (jobs_.empty()) return;
  jobs_.back().upload_bytes += upload_bytes;
  add_weight(jobs_.back(), (cut == Cut::op ? 0 : kWeightOfCut) + weight_of_bytes(upload_bytes));
}

void JobQueue::add_weight(Job& job, int64_t weight) {
  job.weight += weight;
  weight_ += weight;
}

JobQueue::Jobs::iterator JobQueue::remove(Jobs::iterator job) {
  weight_ -= job->weight;
  recycle(std::move(job->tape));
  return jobs_.erase(job);
}

JobId JobQueue::overflow() const {
  if (weight_ <= kMostWeight) return {};
  // Waking once for many jobs is cheaper than once for each.
  auto job = jobs_.begin();
  for (int64_t left = weight_ - job->weight; left > kMostWeight * 3 / 4;) left -= (++job)->weight;
  return job->id;
}

void JobQueue::open(const StepPtr& step) {
  step->id = ++last_step_;
  step->is_open = true;
  open_steps_.push_back(step);
  if (step->phase != Step::Phase::optimizer) return;
  for (const auto& [address, array] : step->saved) array->step = step->id;
}

void JobQueue::close(const StepPtr& step) {
  std::erase(open_steps_, step);
  step->is_open = false;
  step->saved.clear();
}

}  // namespace systole::execute
