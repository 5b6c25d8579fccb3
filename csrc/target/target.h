#pragma once

#include "hlo/ir.h"
#include "lowering/core/facts.h"
#include "pjrt/client.h"

namespace systole::lowering {
class Forms;
}

namespace systole::target {

// All that is particular to one kind of plugin. There is one immutable value for each, which the
// folder of its name makes.
//
// A target has two roles. Programs are *lowered for* one, and *run on* one. They are the same,
// except where the CPU plugin runs a TPU's programs, as in preflight and in tests.
struct Target {
  using Pass = hlo::Function (*)(const hlo::Function&);
  struct Tuning {
    // A serving pass is no faster with fewer rows, and no faster for each token with more tokens.
    int64_t fewest_rows = 1;
    int64_t most_tokens_per_pass = 512;
    // Whether a product with a few rows is faster if its weight is stored as [in, out].
    bool prefers_transposed_weights = false;
  };

  std::string name;
  // What JAX calls it, if only one library in a process can hold it.
  std::vector<std::string> jax_platforms;
  // Whether it computes with the host's cores and memory.
  bool shares_host = false;
  // Whether XLA's collectives reach the devices of other processes.
  bool links_processes = false;
  Tuning tuning;

  // For programs that are lowered for it.
  // The target that exported programs are for, if this one's call code that only we have.
  std::string exports_for;
  lowering::Facts facts;
  const lowering::Forms* forms;
  // Fails if the function has an instruction on which its compiler would abort.
  void (*require_supported)(const hlo::Function&) = [](const hlo::Function&) {};
  // They run on a whole program, in this order, after padding.
  std::vector<Pass> passes;
  // XLA's options.
  pjrt::Options options;
  // More of them for the programs of single ops, which are many and gain little from a long
  // compile.
  pjrt::Options single_op_options;
  // Likewise for the programs in which no array has more bytes than this.
  pjrt::Options small_program_options;
  int64_t most_small_bytes = 0;
  // A program with more takes them as one tuple.
  int64_t most_plain_arguments = INT64_MAX;

  // For programs that run on it.
  pjrt::Client (*open)(const std::string& library, const pjrt::Options& client_options);
  // All but a program's text and options that decides what its compiler makes.
  std::string (*cache_identity)(const pjrt::Client& client, const std::string& library);
  // Whether this very library is known to compute on the host, where a launch never blocks and
  // running ahead gains little. A wrapper of it may not, though it has the same platform's name.
  bool (*computes_on_host)(const std::string& library) = [](const std::string&) { return false; };
  // What an array takes in its memory. Null if that is just its elements.
  int64_t (*stored_bytes)(std::span<const int64_t> dims, int64_t item_size) = nullptr;
  // Gives back the memory that it keeps for later buffers.
  void (*release_spare_memory)() = [] {};
  // XLA's options to add when the programs were lowered for another target.
  pjrt::Options guest_options;
};

// "cpu", "plain_cpu", "cuda" or "tpu". Throws for any other name.
const Target& named(const std::string& name);
// A guess, for before the plugin is opened.
const Target& of_library(const std::string& path);
const Target& of_client(const pjrt::Client& client);

// The rest is for the folders that make the targets, each of which defines its own.
Target make_cpu();
Target make_plain_cpu();
Target make_cuda();
Target make_tpu();

// Plain StableHLO, with PyTorch's arithmetic, on a plugin that needs nothing special.
Target plain_target(std::string name);

// The cache identity of a plugin that is known by its path, size and time.
std::string identity_of_file(const pjrt::Client& client, const std::string& library);
// The variables through which XLA takes options, with their values.
std::string xla_variables();

}  // namespace systole::target
