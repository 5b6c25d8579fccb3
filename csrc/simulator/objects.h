#pragma once

#include <map>

#include "simulator/cpu.h"
#include "simulator/lane.h"
#include "simulator/rules.h"

// The simulator's side of PJRT's opaque types.
namespace systole::simulator {

// Bytes of a device's HBM, which are free again when the last copy of this goes.
using Charge = std::shared_ptr<void>;
// Throws RESOURCE_EXHAUSTED if they do not fit.
Charge charge(PJRT_Device& device, int64_t bytes, const char* purpose);

// What a buffer stands for. Work that uses it keeps it, and so its HBM.
struct Array {
  ~Array() {
    if (inner != nullptr && !repeated)
      status_of([&] { CPU_CALL(Buffer_Destroy, .buffer = inner); });
  }

  PJRT_Device* device;
  Type type;
  Charge memory;
  SignalPtr ready;
  // There once it is ready, unless it failed.
  PJRT_Buffer* inner = nullptr;
  // The transfers from it, for which a donation waits.
  std::vector<SignalPtr> reads;
  // The owner of `inner`, if this only repeats an earlier result.
  std::shared_ptr<Array> repeated;
};
using ArrayPtr = std::shared_ptr<Array>;

struct Program {
  Program(PJRT_Client& client, std::string_view declaration, int64_t code_bytes);
  ~Program();

  PJRT_Client& client;
  std::string declaration;
  Signature signature;
  int64_t code_bytes;
  int64_t scratch_bytes = 0;
  // Those that launch it together, if it is for several, and a hash of its text and options.
  Dims chips;
  uint64_t digest = 0;
  PJRT_LoadedExecutable* inner_loaded = nullptr;
  PJRT_Executable* inner = nullptr;
  // A program is loaded onto a device by its first launch there.
  std::map<PJRT_Device*, Charge> code;
  // While results are repeated: those of its first launch on each device.
  std::map<PJRT_Device*, std::vector<ArrayPtr>> first_results;
};

// Guards the buffers' arrays, the arrays' reads and the programs' code and first results.
inline std::mutex ownership;

}  // namespace systole::simulator

struct PJRT_DeviceDescription {
  int id;
  std::string kind;
  // Empty if it is no TPU.
  systole::Dims coordinates;
  std::vector<PJRT_NamedValue> attributes = {};
};

struct PJRT_Device {
  PJRT_Client* client;
  PJRT_Device* inner;
  PJRT_DeviceDescription description;
  systole::simulator::Lane launches, uploads, downloads;
  // When its last launch was due to end. Only the lane of launches uses this.
  systole::simulator::Clock::time_point idle_since;
  std::mutex memory_mutex;
  int64_t bytes_in_use = 0, peak_bytes = 0;
};

// Lives until the process ends.
struct PJRT_Client {
  // If not, it poses as a thin wrapper of the CPU plugin, with neither a TPU's rules nor its HBM.
  bool is_tpu;
  std::string platform, version;
  int64_t hbm_bytes;
  // A CompileOptionsProto, which each program's own overrides.
  std::string default_options;
  PJRT_Client* inner;
  // Of the whole slice.
  systole::Dims grid;
  std::vector<PJRT_Device*> devices;
};

struct PJRT_Event {
  systole::simulator::SignalPtr signal;
};

struct PJRT_Buffer {
  // Throws if it was donated. The caller holds `ownership`.
  const systole::simulator::ArrayPtr& live() const;

  systole::simulator::ArrayPtr array;
};

struct PJRT_Executable {
  std::shared_ptr<systole::simulator::Program> program;
};

struct PJRT_LoadedExecutable : PJRT_Executable {};

struct PJRT_SerializedExecutable {
  std::string bytes;
};
