// What the stand-in for NVIDIA's driver offers beside NVIDIA's own functions.
//
// TF_FUSED_CARDS lists the cards that it poses as: "Tesla T4:7.5,NVIDIA A100:8.0".
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace stand_in {

struct Card {
  std::string name;
  int major, minor;
};

inline constexpr int kNoDevice = -1;

const std::vector<Card>& Cards();
// That of this thread's context.
int CurrentDevice();
// kNoDevice for the default stream, and for one that was destroyed or never made.
int DeviceOfStream(const void* stream);
// kNoDevice unless all the bytes lie in one live allocation on a device.
int DeviceOfMemory(const void* data, size_t bytes);
void RecordLaunch(const char* name, const void* stream);

// For the tests. A line of name, device and stream for each launch since the last call.
extern "C" const char* TakeLaunches();

}  // namespace stand_in
#pragma GCC visibility pop
