#include "host/object.h"

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "finding.h"

namespace simulator {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kLargestSection = size_t{1} << 30;

[[noreturn]] void damaged() { fail("the kernel's object is damaged, or is not ELF"); }

// Bounds-checked reading of the file.
struct ElfFile {
  explicit ElfFile(std::string_view elf) : bytes(elf) {
    auto header = table<Elf64_Ehdr>(0, sizeof(Elf64_Ehdr))[0];
    if (!elf.starts_with(ELFMAG) || header.e_type != ET_REL) damaged();
    if (header.e_machine != EM_X86_64) {
      fail("the kernel's launcher was compiled for ",
           header.e_machine == EM_AARCH64 ? "Arm (aarch64)" : "another processor",
           ", but the simulator runs x86-64");
    }
    sections = table<Elf64_Shdr>(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
    for (const Elf64_Shdr& section : sections) {
      if (section.sh_type != SHT_SYMTAB) continue;
      if (section.sh_link >= sections.size()) damaged();
      symbols = table<Elf64_Sym>(section.sh_offset, section.sh_size);
      names = slice(sections[section.sh_link].sh_offset, sections[section.sh_link].sh_size);
    }
  }

  std::string_view slice(size_t offset, size_t size) const {
    if (offset > bytes.size() || size > bytes.size() - offset) damaged();
    return bytes.substr(offset, size);
  }

  template <class Entry>
  std::vector<Entry> table(size_t offset, size_t size) const {
    std::string_view source = slice(offset, size);
    std::vector<Entry> entries(size / sizeof(Entry));
    if (!entries.empty()) {
      std::memcpy(entries.data(), source.data(), entries.size() * sizeof(Entry));
    }
    return entries;
  }

  std::string name(const Elf64_Sym& symbol) const {
    if (symbol.st_name >= names.size()) damaged();
    std::string_view rest = names.substr(symbol.st_name);
    return std::string(rest.substr(0, rest.find('\0')));
  }

  std::string_view bytes;
  std::vector<Elf64_Shdr> sections;
  std::vector<Elf64_Sym> symbols;
  std::string_view names;
};

size_t whole_pages(size_t size) { return (size + kPage - 1) / kPage * kPage; }

size_t loaded_size(const Elf64_Shdr& section) {
  if (section.sh_size > kLargestSection) damaged();
  return section.sh_flags & SHF_ALLOC ? whole_pages(section.sh_size) : 0;
}

void* import(const std::string& name, const HostObject::Imports& imports) {
  if (auto found = imports.find(name); found != imports.end()) return found->second;
  bool is_cuda = name.starts_with("_cu") || name.starts_with("cu");
  void* address = is_cuda ? nullptr : dlsym(RTLD_DEFAULT, name.c_str());
  if (!address) fail("the kernel's launcher calls ", name, ", which is not modelled");
  return address;
}

// The DSL uses the large code model, in which every relocation fills 64 bits. The global offset
// table has a slot for each symbol.
void relocate(const Elf64_Rela& relocation, std::byte* place, void** table) {
  auto number = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  size_t index = ELF64_R_SYM(relocation.r_info);
  uint64_t value = relocation.r_addend;
  switch (int type = ELF64_R_TYPE(relocation.r_info)) {
    case R_X86_64_64:
      value += number(table[index]);
      break;
    case R_X86_64_PC64:
      value += number(table[index]) - number(place);
      break;
    case R_X86_64_GOTOFF64:
    case R_X86_64_PLTOFF64:
      value += number(table[index]) - number(table);
      break;
    case R_X86_64_GOT64:
      value += index * sizeof(void*);
      break;
    case R_X86_64_GOTPC64:
      value += number(table) - number(place);
      break;
    default:
      fail("the kernel's object has a relocation of type ", type, ", which is not modelled");
  }
  std::memcpy(place, &value, sizeof value);
}

void relocate_all(const ElfFile& file, const std::vector<std::byte*>& starts, void** table) {
  for (const Elf64_Shdr& list : file.sections) {
    if (list.sh_type != SHT_RELA) continue;
    if (list.sh_info >= starts.size()) damaged();
    size_t size = loaded_size(file.sections[list.sh_info]);
    if (!size) continue;
    for (const auto& relocation : file.table<Elf64_Rela>(list.sh_offset, list.sh_size)) {
      if (relocation.r_offset > size - 8 || ELF64_R_SYM(relocation.r_info) >= file.symbols.size()) {
        damaged();
      }
      relocate(relocation, starts[list.sh_info] + relocation.r_offset, table);
    }
  }
}

std::shared_ptr<std::byte> map_pages(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) damaged();
  return {static_cast<std::byte*>(pages), [size](std::byte* start) { munmap(start, size); }};
}

}  // namespace

HostObject::HostObject(std::string_view elf, const Imports& imports) {
  ElfFile file(elf);
  size_t table_size = whole_pages(file.symbols.size() * sizeof(void*)), size = table_size;
  for (const Elf64_Shdr& section : file.sections) size += loaded_size(section);
  image_ = map_pages(size);
  void** table = reinterpret_cast<void**>(image_.get());

  std::vector<std::byte*> starts;
  std::byte* next = image_.get() + table_size;
  for (const Elf64_Shdr& section : file.sections) {
    starts.push_back(next);
    if (loaded_size(section) && section.sh_type != SHT_NOBITS) {
      std::memcpy(next, file.slice(section.sh_offset, section.sh_size).data(), section.sh_size);
    }
    next += loaded_size(section);
  }

  for (size_t index = 1; index < file.symbols.size(); ++index) {
    const Elf64_Sym& entry = file.symbols[index];
    std::string name = file.name(entry);
    if (entry.st_shndx == SHN_UNDEF) {
      table[index] = name == "_GLOBAL_OFFSET_TABLE_" ? table : import(name, imports);
    } else if (entry.st_shndx < starts.size()) {
      table[index] = symbols_[name] = starts[entry.st_shndx] + entry.st_value;
    }
  }
  relocate_all(file, starts, table);

  for (size_t index = 0; index < starts.size(); ++index) {
    const Elf64_Shdr& section = file.sections[index];
    if (section.sh_flags & SHF_EXECINSTR &&
        mprotect(starts[index], loaded_size(section), PROT_READ | PROT_EXEC)) {
      fail("this process may not map the kernel's launcher as executable");
    }
  }
}

void* HostObject::symbol(const std::string& name) const {
  auto found = symbols_.find(name);
  if (found == symbols_.end()) fail("the kernel's object has no symbol ", name);
  return found->second;
}

}  // namespace simulator
