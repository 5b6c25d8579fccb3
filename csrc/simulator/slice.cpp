#include "simulator/slice.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "base/error.h"
#include "simulator/control.h"

namespace systole::simulator {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::vector<std::string> list_in(const char* name, char separator = ',') {
  std::istringstream text(variable(name));
  std::vector<std::string> items;
  for (std::string item; std::getline(text, item, separator);) items.push_back(item);
  require(!items.empty(), name, " is not set");
  return items;
}

Dims numbers_in(const char* name) {
  Dims numbers;
  for (const std::string& item : list_in(name)) {
    require(!item.empty() && item.find_first_not_of("0123456789") == std::string::npos, name,
            " cannot be ", variable(name));
    numbers.push_back(std::stoll(item));
  }
  return numbers;
}

// A name in Linux's abstract namespace stands for a port or a chip. It carries no data, and goes
// with its process. The Store's port keeps the jobs on one machine apart.
class Name {
 public:
  explicit Name(const std::string& what) {
    const std::string name =
        concat("systole-simulator-",
               std::hash<std::string>()(concat(variable("MASTER_PORT"), ' ',
                                               variable("MEGASCALE_SLICE_ID"), ' ', what)));
    std::ranges::copy(name, address_.sun_path + 1);
  }

  // For as long as the process lives.
  bool claim() const { return bind(new_socket(), address(), sizeof address_) == 0; }
  bool is_claimed() const {
    const int probe = new_socket();
    const bool found = connect(probe, address(), sizeof address_) == 0;
    close(probe);
    return found;
  }

 private:
  static int new_socket() { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); }
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }

  sockaddr_un address_{.sun_family = AF_UNIX};
};

void check_flags() {
  std::map<std::string, std::string> flags;
  for (const std::string& flag : list_in("LIBTPU_INIT_ARGS", ' '))
    flags[flag.substr(0, flag.find('='))] = flag.substr(flag.find('=') + 1);
  require(flags["--slicebuilder_use_insecure_grpc"] == "true",
          "the slice's workers have no credentials for their handshake");
}

struct Gathering {
  std::shared_ptr<Program> program;
  std::set<int64_t> chips;
};

}  // namespace

Dims process_bounds() { return numbers_in("TPU_PROCESS_BOUNDS"); }

int join_slice(int64_t devices_per_chip) {
  const Dims bounds = process_bounds();
  require(devices_per_chip == 1 ? bounds.size() == 3
                                : bounds.size() == 4 && bounds[3] == devices_per_chip,
          "TPU_PROCESS_BOUNDS cannot be ", to_string(bounds), " for chips of ", devices_per_chip,
          " devices");
  require(bounds[0] == 1 || bounds[1] > 1, "no slice has the shape ", to_string(bounds));
  const Dims one(bounds.size(), 1);
  require(numbers_in("TPU_HOST_BOUNDS") == bounds &&
              numbers_in("TPU_CHIPS_PER_HOST_BOUNDS") == one &&
              numbers_in("TPU_CHIPS_PER_PROCESS_BOUNDS") == one,
          "the bounds of the hosts and those of the processes disagree");
  const std::vector<std::string> addresses = list_in("TPU_PROCESS_ADDRESSES");
  require(std::ssize(addresses) == product(bounds), "expected ", product(bounds),
          " worker addresses, got ", addresses.size());
  const int64_t task = numbers_in("CLOUD_TPU_TASK_ID")[0];
  require(
      task < std::ssize(addresses) && addresses[task].ends_with(":" + variable("TPU_PROCESS_PORT")),
      "task ", task, " does not listen on TPU_PROCESS_PORT");
  check_flags();
  const Dims chips = numbers_in("TPU_VISIBLE_CHIPS");
  const std::string host = addresses[task].substr(0, addresses[task].rfind(':'));
  require(chips.size() == 1 && Name(concat(host, " chip ", chips[0])).claim(), "the chips ",
          to_string(chips), " are not one that is free");
  require(Name(addresses[task]).claim(), addresses[task], " is in use");
  for (const std::string& address : addresses) {
    while (!Name(address).is_claimed()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return static_cast<int>(task);
}

std::shared_ptr<Program> meet_chips(const std::shared_ptr<Program>& program, int chip,
                                    int launch_id) {
  const Dims& assigned = program->chips;
  if (assigned.empty()) return program;
  require(contains(assigned, chip), "the program is for the chips ", to_string(assigned),
          ", and not ", chip);
  static auto& mutex = *new std::mutex;
  static auto& arrived = *new std::condition_variable;
  static auto& gatherings = *new std::map<std::pair<uint64_t, int>, std::shared_ptr<Gathering>>;
  const std::pair key(program->digest, launch_id);
  std::unique_lock lock(mutex);
  const std::shared_ptr<Gathering> gathering =
      gatherings.try_emplace(key, std::make_shared<Gathering>(program)).first->second;
  gathering->chips.insert(chip);
  arrived.notify_all();
  const bool is_whole = arrived.wait_for(
      lock, control::patience(), [&] { return gathering->chips.size() == assigned.size(); });
  gatherings.erase(key);
  Dims absent = assigned;
  std::erase_if(absent, [&](int64_t other) { return gathering->chips.contains(other); });
  require(is_whole, "the chips ", to_string(absent),
          " did not make this launch, to which they are assigned");
  return gathering->program;
}

}  // namespace systole::simulator
