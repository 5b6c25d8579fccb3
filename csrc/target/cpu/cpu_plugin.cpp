#include "target/cpu/cpu_plugin.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <span>

#include "target/cpu/arena.h"

namespace systole::pjrt {
namespace {

// malloc keeps smaller blocks at hand by itself.
constexpr size_t kLeastInArena = 32 << 10;
Arena* arena = nullptr;

bool is_cpu_plugin(const std::string& library) { return library.ends_with("/xla_cpu_pjrt.so"); }

int allocate_aligned(void** result, size_t alignment, size_t size) {
  *result =
      size >= kLeastInArena && alignment <= Arena::kAlignment ? arena->allocate(size) : nullptr;
  return *result != nullptr ? 0 : posix_memalign(result, alignment, size);
}

void release(void* block) { arena->owns(block) ? arena->release(block) : free(block); }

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

}  // namespace

CpuPluginEnvironment::CpuPluginEnvironment(const std::string& library) {
  if (!is_cpu_plugin(library)) return;
  const auto save = [&](const char* name) {
    const char* value = std::getenv(name);
    return saved_
        .emplace_back(name, value != nullptr ? std::optional<std::string>(value) : std::nullopt)
        .second;
  };
  setenv("TF_CPP_MIN_LOG_LEVEL", save("TF_CPP_MIN_LOG_LEVEL").value_or("1").c_str(), 1);
  // LLVM's search for CRC loops takes exponential time on a reduction of a long formula.
  const std::string ours = "--xla_backend_extra_options=-disable-loop-idiom-hashrecognize ";
  const std::string theirs = save("XLA_FLAGS").value_or("");
  const bool names_a_file = theirs.find("--") == std::string::npos && !theirs.empty();
  if (!names_a_file) setenv("XLA_FLAGS", (ours + theirs).c_str(), 1);
}

CpuPluginEnvironment::~CpuPluginEnvironment() {
  for (const auto& [name, value] : saved_) value ? setenv(name, value->c_str(), 1) : unsetenv(name);
}

void tune_allocator(const std::string& library) {
  void* handle = is_cpu_plugin(library) ? dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD) : nullptr;
  const link_map* map = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) return;
  const auto allocating = import_slots(*map, "posix_memalign"),
             freeing = import_slots(*map, "free");
  if (arena != nullptr || freeing.empty() || !std::ranges::all_of(allocating, make_writable) ||
      !std::ranges::all_of(freeing, make_writable)) {
    return;
  }
  arena = new Arena(static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)));
  for (void** slot : freeing) *slot = reinterpret_cast<void*>(release);
  for (void** slot : allocating) *slot = reinterpret_cast<void*>(allocate_aligned);
}

}  // namespace systole::pjrt
