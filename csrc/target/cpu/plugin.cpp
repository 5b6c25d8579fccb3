#include "target/cpu/plugin.h"

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <span>

#include "target/cpu/arena.h"
#include "target/cpu/kernel_calls.h"

namespace systole::target::cpu {
namespace {

// malloc keeps smaller blocks at hand by itself.
constexpr size_t kLeastInArena = 32 << 10;
Arena* arena = nullptr;
SmallBlocks* small_blocks = nullptr;

int allocate_aligned(void** result, size_t alignment, size_t size) {
  *result = alignment > Arena::kAlignment ? nullptr
            : size >= kLeastInArena       ? arena->allocate(size)
            : size <= SmallBlocks::kBytes ? small_blocks->allocate()
                                          : nullptr;
  return *result != nullptr ? 0 : posix_memalign(result, alignment, size);
}

void release(void* block) {
  if (small_blocks->owns(block)) return small_blocks->release(block);
  arena->owns(block) ? arena->release(block) : free(block);
}

// NOLINTBEGIN(performance-no-int-to-ptr): the dynamic linker's tables hold addresses as integers.

// The slots in which `library` keeps the address of another library's function `name`.
std::vector<void**> import_slots(const link_map& library, std::string_view name) {
  const auto entry = [&](int64_t tag) -> uintptr_t {
    const Elf64_Dyn* item = library.l_ld;
    while (item->d_tag != DT_NULL && item->d_tag != tag) ++item;
    return item->d_tag == tag ? item->d_un.d_ptr : 0;
  };
  if (entry(DT_PLTREL) != DT_RELA || entry(DT_JMPREL) < library.l_addr) return {};
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(entry(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
  std::vector<void**> slots;
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    for (const Elf64_Rela& import : std::span(reinterpret_cast<const Elf64_Rela*>(entry(table)),
                                              entry(bytes) / sizeof(Elf64_Rela))) {
      const size_t symbol = ELF64_R_SYM(import.r_info);
      if (symbol != 0 && names + symbols[symbol].st_name == name)
        slots.push_back(reinterpret_cast<void**>(library.l_addr + import.r_offset));
    }
  }
  return slots;
}

bool make_writable(void** slot) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  return mprotect(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) / page * page), page,
                  PROT_READ | PROT_WRITE) == 0;
}

// NOLINTEND(performance-no-int-to-ptr)

// Sets a variable for as long as this lives, so that no other XLA sees it, here or in a child.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value)
      : name_(name), outside_(variable(name)) {
    setenv(name, value.c_str(), 1);
  }
  ~ScopedVariable() { outside_ ? setenv(name_, outside_->c_str(), 1) : unsetenv(name_); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

  static std::optional<std::string> variable(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
  }

 private:
  const char* name_;
  std::optional<std::string> outside_;
};

}  // namespace

bool is_cpu_plugin(const std::string& library) { return library.ends_with("/xla_cpu_pjrt.so"); }

pjrt::Client open(const std::string& library, const pjrt::Options& client_options) {
  if (!is_cpu_plugin(library)) return {pjrt::Plugin::load(library), client_options};
  const char* const log_level = "TF_CPP_MIN_LOG_LEVEL";
  const ScopedVariable quiet(log_level, ScopedVariable::variable(log_level).value_or("1"));
  // LLVM's search for CRC loops takes exponential time on a reduction of a long formula.
  const std::string ours = "--xla_backend_extra_options=-disable-loop-idiom-hashrecognize ";
  const std::string theirs = ScopedVariable::variable("XLA_FLAGS").value_or("");
  const bool names_a_file = theirs.find("--") == std::string::npos && !theirs.empty();
  const ScopedVariable flags("XLA_FLAGS", names_a_file ? theirs : ours + theirs);
  const pjrt::Plugin& plugin = pjrt::Plugin::load(library);
  register_kernels(plugin);
  return {plugin, client_options};
}

void release_spare_memory() {
  if (arena != nullptr) arena->trim();
  malloc_trim(0);
}

void use_arena(const std::string& library) {
  if (!is_cpu_plugin(library) || arena != nullptr) return;
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  const link_map* map = nullptr;
  require(handle != nullptr && dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0,
          library, " is not loaded");
  const auto allocating = import_slots(*map, "posix_memalign"),
             freeing = import_slots(*map, "free");
  require(!allocating.empty() && !freeing.empty(), library,
          " does not import posix_memalign and free");
  require(
      std::ranges::all_of(allocating, make_writable) && std::ranges::all_of(freeing, make_writable),
      "the imports of ", library, " cannot be rewritten");
  arena = new Arena(static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)));
  small_blocks = new SmallBlocks;
  // `free` comes first, so that no block of the arena's can reach the real one.
  for (void** slot : freeing) *slot = reinterpret_cast<void*>(release);
  for (void** slot : allocating) *slot = reinterpret_cast<void*>(allocate_aligned);
}

}  // namespace systole::target::cpu
