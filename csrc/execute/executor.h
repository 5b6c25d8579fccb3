#pragma once

#include "compile/compiler.h"

namespace systole::execute {

using namespace trace;

// All that the devices ask of the plugin. It is the one seam at which a dry run steps in.
class Executor {
 public:
  Executor(const pjrt::Client& client, const std::string& library, compile::Compiler& compiler)
      : client(client),
        runs_on(target::of_client(client)),
        is_on_host(runs_on.computes_on_host(library)),
        compiler(compiler) {}
  virtual ~Executor() = default;

  virtual std::string kind(PJRT_Device* device) const { return client.kind(device); }
  // In bytes.
  virtual int64_t capacity(PJRT_Device* device) const;

  // Throws if XLA does not accept them.
  virtual void check_options(const pjrt::Options& options) const;
  // Returns at once, and sets `program->compiled` later.
  virtual void compile(compile::Order order) { compiler.start(std::move(order)); }
  // Fills `results` with the tape's outputs and then, if there is one, the status of its checks.
  // The arguments at the positions `kept` are copied where the program would take them over.
  virtual pjrt::Event launch(const compile::Program& program, const Tape& tape, PJRT_Device* device,
                             std::span<PJRT_Buffer* const> arguments,
                             std::span<PJRT_Buffer*> results, const Dims& kept) const;
  virtual pjrt::Upload upload(PJRT_Device* device, const Type& type, const void* data,
                              std::shared_ptr<const void> lender) const {
    return client.upload(device, type, data, std::move(lender));
  }
  // Called at each read once the array is made, with no lock held. Returns whether it has answered
  // in place of a download.
  virtual bool answer_read(const Array& /*array*/, void* /*destination*/) { return false; }

  // If not, each cut is launched before it returns, and each read waits before it downloads.
  virtual bool runs_ahead() const { return true; }
  // Whether launches compute their results, and whether an upload of this type keeps its elements.
  virtual bool computes() const { return true; }
  virtual bool keeps_upload(const Type& /*type*/) const { return true; }
  bool has_elements(const Array& array) const {
    return keeps_upload(*array.type) && (computes() || !array.launch);
  }

  const pjrt::Client& client;
  const target::Target& runs_on;
  // See Target::computes_on_host.
  const bool is_on_host;
  compile::Compiler& compiler;
};

}  // namespace systole::execute
