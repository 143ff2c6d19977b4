// The cards, and a context for each.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>

#include "tests/cuda/driver/nvidia.h"

using namespace stand_in;

struct CUctx_st {
  int device;
};

namespace {

constexpr int kMaxCards = 2;
CUctx_st contexts[kMaxCards] = {{0}, {1}};
thread_local CUcontext current = nullptr;

std::vector<Card> ReadCards() {
  const char* variable = std::getenv("TF_FUSED_CARDS");
  std::istringstream text(variable ? variable : "");
  std::vector<Card> cards;
  Card card;
  char dot;
  while (std::getline(text, card.name, ':') && text >> card.major >> dot >> card.minor) {
    cards.push_back(card);
    text.ignore();
  }
  if (cards.empty() || cards.size() > kMaxCards) {
    std::fputs("TF_FUSED_CARDS must name one or two cards, such as \"Tesla T4:7.5\"\n", stderr);
    std::abort();
  }
  return cards;
}

bool Exists(int device) { return device >= 0 && device < static_cast<int>(Cards().size()); }

}  // namespace

const std::vector<Card>& stand_in::Cards() {
  static const auto& cards = *new std::vector<Card>(ReadCards());
  return cards;
}

int stand_in::CurrentDevice() { return current ? current->device : kNoDevice; }

// CUDA_VISIBLE_DEVICES can hide all cards here, but not choose among them.
CUresult cuInit(unsigned) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible && (!*visible || *visible == '-') ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) { return Answer(version, CUDA_VERSION); }
CUresult cuGetErrorName(CUresult, const char** name) { return Answer(name, "CUDA_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) {
  return Answer(text, "the stand-in driver lacks or refused a call");
}

CUresult cuDeviceGetCount(int* count) { return Answer(count, Cards().size()); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Exists(ordinal) ? Answer(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "%s", Cards().at(device).name.c_str());
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  std::snprintf(id, size, "0000:%02x:00.0", device + 1);
  return CUDA_SUCCESS;
}
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return Answer(can, 1); }

// Every card has these limits, and no optional feature but virtual memory.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, Cards().at(device).major},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, Cards().at(device).minor},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 40},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 16},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 0x7fffffff},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 0xffff},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 0xffff},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 1 << 16},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 1 << 16},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 99 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 100 << 10},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 4 << 20},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'500'000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 5'000'000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 256},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
  };
  return Answer(value, values.count(attribute) ? values.at(attribute) : 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Exists(device) ? Answer(context, &contexts[device]) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxSetFlags(CUdevice, unsigned) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return Answer(active, 0);
}
CUresult cuCtxSetCurrent(CUcontext context) { return Answer(&current, context); }
CUresult cuCtxGetCurrent(CUcontext* context) { return Answer(context, current); }
CUresult cuCtxGetDevice(CUdevice* device) {
  return current ? Answer(device, current->device) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxEnablePeerAccess(CUcontext, unsigned) { return CUDA_SUCCESS; }
