// Compiled without sanitizers, for speed. It touches a kernel's memory only through memcpy, which
// ASan intercepts all the same.
#include "tests/cuda/emulator/hardware.h"

#include <string_view>
#include <vector>

#include "tests/cuda/emulator/layouts.h"

namespace tf_fused::cuda {
namespace {

using namespace emulator;

constexpr int kPoison = 0xFF;

struct Copy {
  void* to;
  const void* from;
};

std::string_view shared_memory;
std::vector<std::vector<Copy>> pending_copies;

void RequireSharedVector(const void* pointer) {
  const char* at = static_cast<const char*>(pointer);
  if (at < shared_memory.begin() || at + 16 > shared_memory.end()) Fail("not in shared memory");
  if (reinterpret_cast<uintptr_t>(at) % 16) Fail("a shared address is not aligned to 16 bytes");
}

// Calls operation(lanes) once the whole warp has come, each lane with its `own`.
template <class Own, void (*kOperation)(Own* const*)>
void Together(Own& own) {
  Converge([](void* const* lanes) { kOperation(reinterpret_cast<Own* const*>(lanes)); }, &own);
}

struct Exchange {
  uint32_t bits;
  int source;
  uint32_t result;
};
void ShuffleAll(Exchange* const* lanes) {
  for (int i = 0; i < kLanes; ++i) lanes[i]->result = lanes[lanes[i]->source]->bits;
}
void OrAll(Exchange* const* lanes) {
  uint32_t all = 0;
  for (int i = 0; i < kLanes; ++i) all |= lanes[i]->bits;
  for (int i = 0; i < kLanes; ++i) lanes[i]->result = all;
}

struct Load {
  const void* row;
  uint16_t elements[8];
};
template <bool kTransposed>
void LoadAll(Load* const* lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const Position from = LoadedFrom(lane, i, kTransposed);
      lanes[lane]->elements[i] = static_cast<const uint16_t*>(lanes[from.row]->row)[from.column];
    }
  }
}
template <bool kTransposed>
void LoadFragment(uint32_t (&pairs)[4], const void* row) {
  RequireSharedVector(row);
  Load own = {row};
  Together<Load, LoadAll<kTransposed>>(own);
  std::memcpy(pairs, own.elements, sizeof pairs);
}

float ValueOf(Float16 x) { return Widen(x); }
float ValueOf(BFloat16 x) { return FloatFromBits(uint32_t{x.bits} << 16); }

struct Operands {
  uint32_t a[4], b[2];
  float c[4];
};
template <class T>
void MultiplyAll(Operands* const* lanes) {
  const auto element = [](const uint32_t* pairs, int i) {
    return ValueOf(T{static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)});
  };
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i)
      a[InA(lane, i).row][InA(lane, i).column] = element(lanes[lane]->a, i);
    for (int i = 0; i < 4; ++i)
      b[InB(lane, i).column][InB(lane, i).row] = element(lanes[lane]->b, i);
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) lanes[lane]->c[i] += product[InC(lane, i).row][InC(lane, i).column];
  }
}
template <class T>
void Multiply(Operands own, float& c0, float& c1, float& c2, float& c3) {
  Together<Operands, MultiplyAll<T>>(own);
  c0 = own.c[0], c1 = own.c[1], c2 = own.c[2], c3 = own.c[3];
}

// To nearest, and on a tie to even.
uint32_t DropLowBits(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

uint32_t ToFloat16(float x) {
  const uint32_t sign = BitsOf(x) >> 16 & 0x8000;
  const float size = std::fabs(x);
  if (std::isnan(x)) return 0x7FFF;
  if (size >= 65520) return sign | 0x7C00;
  if (size < 0x1p-14f) return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24f));
  return sign | DropLowBits(BitsOf(size * 0x1p-112f), 13);
}

uint32_t ToBFloat16(float x) { return std::isnan(x) ? 0x7FFF : DropLowBits(BitsOf(x), 16); }

}  // namespace

bool SyncBlockAndAny(bool condition) {
  static bool any = false;
  any |= condition;
  Barrier();
  const bool result = any;
  Barrier();
  any = false;
  Barrier();
  return result;
}

uint32_t ShuffleBits(uint32_t bits, int lane) {
  if (lane < 0 || lane >= kLanes) Fail("a shuffle names no lane");
  Exchange own = {bits, lane};
  Together<Exchange, ShuffleAll>(own);
  return own.result;
}

uint32_t OrAcrossWarp(uint32_t bits) {
  Exchange own = {bits};
  Together<Exchange, OrAll>(own);
  return own.result;
}

void CopyAsync(void* shared, const void* global) {
  RequireSharedVector(shared);
  if (reinterpret_cast<uintptr_t>(global) % 16) Fail("a copy's source is not aligned to 16 bytes");
  std::memset(shared, kPoison, 16);
  pending_copies[current_thread].push_back({shared, global});
}

void WaitForCopies() {
  // A size that the compiler knew would be copied inline, out of ASan's sight.
  const volatile size_t bytes = 16;
  for (const Copy& copy : pending_copies[current_thread]) std::memcpy(copy.to, copy.from, bytes);
  pending_copies[current_thread].clear();
}

void LoadMatrices(uint32_t (&pairs)[4], const void* row) { LoadFragment<false>(pairs, row); }
void LoadMatricesTransposed(uint32_t (&pairs)[4], const void* row) {
  LoadFragment<true>(pairs, row);
}

void MultiplyMatrices(Float16, float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4],
                      uint32_t b0, uint32_t b1) {
  Multiply<Float16>({{a[0], a[1], a[2], a[3]}, {b0, b1}, {c0, c1, c2, c3}}, c0, c1, c2, c3);
}
void MultiplyMatrices(BFloat16, float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4],
                      uint32_t b0, uint32_t b1) {
  Multiply<BFloat16>({{a[0], a[1], a[2], a[3]}, {b0, b1}, {c0, c1, c2, c3}}, c0, c1, c2, c3);
}

float Widen(Float16 x) {
  const uint32_t size = x.bits & 0x7FFFu, sign = (x.bits & 0x8000u) << 16;
  if (size < 0x400) return FloatFromBits(sign | BitsOf(size * 0x1p-24f));
  return FloatFromBits(sign | ((size << 13) + ((size >= 0x7C00 ? 224u : 112u) << 23)));
}

uint32_t RoundPair(Float16, float low, float high) {
  return ToFloat16(high) << 16 | ToFloat16(low);
}
uint32_t RoundPair(BFloat16, float low, float high) {
  return ToBFloat16(high) << 16 | ToBFloat16(low);
}

float Exp2(float x) {
  if (std::isnan(x)) return x;
  return x < -126 ? 0 : FloatFromBits(DropLowBits(BitsOf(exp2f(x)), 1) << 1);
}
float CoarseTanh(float x) {
  return std::isnan(x) ? x : FloatFromBits(DropLowBits(BitsOf(tanhf(x)), 13) << 13);
}

cudaError_t RunGrid(int64_t blocks, int threads, size_t shared_bytes, void* stream,
                    const std::function<void(int64_t, void*)>& body) {
  if (blocks < 1 || blocks > kMaxGridBlocks) return cudaErrorInvalidConfiguration;
  const char* order = std::getenv("TF_FUSED_EMULATOR_ORDER");
  const bool reversed = order && order == std::string_view("reverse");
  return RunOnStream(stream, [&] {
    std::vector<char> shared(shared_bytes);
    shared_memory = {shared.data(), shared.size()};
    pending_copies.resize(threads);
    for (int64_t i = 0; i < blocks; ++i) {
      std::memset(shared.data(), kPoison, shared.size());
      RunThreads(threads, reversed, [&] {
        body(reversed ? blocks - 1 - i : i, shared.data());
        if (!pending_copies[current_thread].empty()) Fail("a thread ended with copies in flight");
      });
    }
  });
}

}  // namespace tf_fused::cuda
