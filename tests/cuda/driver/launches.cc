// The record of launches, and XLA's modules. Their kernels do nothing, but their constants are
// real.
#include <elf.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "tests/cuda/driver/nvidia.h"

using namespace stand_in;

struct CUmod_st {
  struct Global {
    CUdeviceptr address;
    size_t bytes;
  };
  std::map<std::string, Global> globals;
};

namespace {

std::mutex mutex;
auto& launches = *new std::string;

// A cubin is an ELF file.
CUresult LoadGlobals(const char* cubin, CUmod_st& module) {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header.e_shoff);
  for (const Elf64_Shdr* table = sections; table < sections + header.e_shnum; ++table) {
    if (table->sh_type != SHT_SYMTAB) continue;
    const char* names = cubin + sections[table->sh_link].sh_offset;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(cubin + table->sh_offset);
    for (size_t i = 0; i < table->sh_size / sizeof(Elf64_Sym); ++i) {
      const Elf64_Sym& symbol = symbols[i];
      if (ELF64_ST_TYPE(symbol.st_info) != STT_OBJECT || !symbol.st_size) continue;
      CUdeviceptr address;
      if (const CUresult error = cuMemAlloc(&address, symbol.st_size)) return error;
      module.globals[names + symbol.st_name] = {address, symbol.st_size};
      const Elf64_Shdr& home = sections[symbol.st_shndx];
      if (home.sh_type == SHT_NOBITS) {
        cuMemsetD8Async(address, 0, symbol.st_size, nullptr);
      } else {
        cuMemcpyHtoDAsync(address, cubin + home.sh_offset + symbol.st_value, symbol.st_size,
                          nullptr);
      }
    }
  }
  return CUDA_SUCCESS;
}

}  // namespace

void stand_in::RecordLaunch(const char* name, const void* stream) {
  const std::lock_guard lock(mutex);
  launches += name + (" " + std::to_string(CurrentDevice())) + " " +
              std::to_string(reinterpret_cast<uintptr_t>(stream)) + "\n";
}

const char* stand_in::TakeLaunches() {
  static std::string taken;
  const std::lock_guard lock(mutex);
  taken = std::exchange(launches, "");
  return taken.c_str();
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = new CUmod_st;
  if (std::memcmp(image, ELFMAG, SELFMAG)) return CUDA_SUCCESS;
  return LoadGlobals(static_cast<const char*>(image), **module);
}
CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}
CUresult cuModuleUnload(CUmodule module) {
  for (const auto& [name, global] : module->globals) cuMemFree(global.address);
  delete module;
  return CUDA_SUCCESS;
}
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule module, const char* name) {
  const auto found = module->globals.find(name);
  if (found == module->globals.end()) return CUDA_ERROR_NOT_FOUND;
  *bytes = found->second.bytes;
  return Answer(address, found->second.address);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return AnswerWithHandle(function);
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) {
  return Answer(value, 0);
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  RecordLaunch("stock", stream);
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  RecordLaunch("stock", config->hStream);
  return CUDA_SUCCESS;
}
