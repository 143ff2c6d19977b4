// Wrappers for the instructions of AMX, Intel's matrix unit. It has eight *tile* registers, each of
// which holds a matrix of up to 16 rows of 64 bytes.
//
// They are inline assembly because GCC's intrinsics misstate what memory they read: the tile load
// claims to read none, and the configuration load only 8 bytes. The optimiser then drops or delays
// stores that they depend on. Here each instruction that touches memory is a compiler barrier.
#pragma once

#include <cstdint>

namespace tf_fused::cpu::amx {

// A whole tile is a square of this many 32-bit words: floats, or pairs of bfloat16.
inline constexpr int kSide = 16;

// The shapes of the tiles, as the processor reads them. Palette 0 means that no tile is in use, and
// palette 1 has the eight tiles.
struct alignas(64) Configuration {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t bytes_per_row[16];
  uint8_t rows[16];
};
static_assert(sizeof(Configuration) == 64);

inline constexpr Configuration kWholeTiles = {
    1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

[[gnu::always_inline]] inline void Configure(const Configuration& configuration) {
  asm volatile("ldtilecfg (%0)" : : "r"(&configuration) : "memory");
}
[[gnu::always_inline]] inline Configuration PresentConfiguration() {
  Configuration configuration = {};
  asm volatile("sttilecfg (%0)" : : "r"(&configuration) : "memory");
  return configuration;
}
[[gnu::always_inline]] inline void Release() { asm volatile("tilerelease"); }

template <int kTile>
[[gnu::always_inline]] inline void Clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

// Loads a tile. Here and below, `stride` is the distance between rows, in 32-bit words.
template <int kTile>
[[gnu::always_inline]] inline void LoadTile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}
// Like LoadTile, for data that should not push other data out of L1.
template <int kTile>
[[gnu::always_inline]] inline void StreamTile(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
[[gnu::always_inline]] inline void SaveTile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

// Adds to sums[i][j], for every k, the dot product of the pairs left[i][k] and right[k][j].
template <int kSums, int kLeft, int kRight>
[[gnu::always_inline]] inline void AddProduct() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

// Gives all tiles their full size while it lives, and then restores the thread's earlier
// configuration. Other libraries share the thread, and oneDNN may rely on finding its own
// configuration again.
class WholeTiles {
 public:
  WholeTiles() : others_(PresentConfiguration()) { Configure(kWholeTiles); }
  WholeTiles(const WholeTiles&) = delete;
  ~WholeTiles() { others_.palette ? Configure(others_) : Release(); }

 private:
  const Configuration others_;
};

}  // namespace tf_fused::cpu::amx
