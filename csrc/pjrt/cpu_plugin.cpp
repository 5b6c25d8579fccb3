#include "pjrt/cpu_plugin.h"

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <span>

namespace systole::pjrt {
namespace {

constexpr size_t kHugePage = 2 << 20;
// malloc maps anything larger anew each time, and recycles the rest.
constexpr size_t kLargestRecycled = 32 << 20;
constexpr size_t kLargestSpare = 256 << 20;

// The last large block that the plugin freed. The next launch of its program needs just that.
std::atomic<void*> spare = nullptr;

bool is_cpu_plugin(const std::string& library) { return library.ends_with("/xla_cpu_pjrt.so"); }

int allocate_aligned(void** result, size_t alignment, size_t size) {
  if (size <= kLargestRecycled) return posix_memalign(result, alignment, size);
  void* block = spare.exchange(nullptr);
  const size_t room = malloc_usable_size(block);
  if (room >= size && room <= 2 * size && alignment <= kHugePage) {
    *result = block;
    return 0;
  }
  free(block);
  const int status = posix_memalign(result, std::max(alignment, kHugePage), size);
  if (status == 0) madvise(*result, size, MADV_HUGEPAGE);
  return status;
}

void release(void* block) {
  const size_t size =
      reinterpret_cast<uintptr_t>(block) % kHugePage == 0 ? malloc_usable_size(block) : 0;
  free(size > kLargestRecycled && size <= kLargestSpare ? spare.exchange(block) : block);
}

// NOLINTBEGIN(performance-no-int-to-ptr): the dynamic linker's tables hold addresses as integers.

// The slot through which `library` calls the function `name` of another library.
void** import_slot(const link_map& library, std::string_view name) {
  const auto entry = [&](int64_t tag) -> uintptr_t {
    const Elf64_Dyn* item = library.l_ld;
    while (item->d_tag != DT_NULL && item->d_tag != tag) ++item;
    return item->d_tag == tag ? item->d_un.d_ptr : 0;
  };
  if (entry(DT_PLTREL) != DT_RELA || entry(DT_JMPREL) < library.l_addr) return nullptr;
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(entry(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
  for (const Elf64_Rela& import : std::span(reinterpret_cast<const Elf64_Rela*>(entry(DT_JMPREL)),
                                            entry(DT_PLTRELSZ) / sizeof(Elf64_Rela))) {
    if (names + symbols[ELF64_R_SYM(import.r_info)].st_name == name)
      return reinterpret_cast<void**>(library.l_addr + import.r_offset);
  }
  return nullptr;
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
  const auto replace = [&](std::string_view name, auto* function) {
    void** slot = import_slot(*map, name);
    if (slot != nullptr && make_writable(slot)) *slot = reinterpret_cast<void*>(function);
  };
  replace("posix_memalign", allocate_aligned);
  replace("free", release);
}

}  // namespace systole::pjrt
