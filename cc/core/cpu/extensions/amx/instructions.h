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

// Assemblers before binutils 2.36 do not know these instructions, so they are given as bytes. All
// begin alike. An address is in rax, and the stride of a tile's rows in rdx.
#define TF_FUSED_AMX_BYTES(rest) ".byte 0xC4, 0xE2, " rest

// ldtilecfg
[[gnu::always_inline]] inline void Configure(const Configuration& configuration) {
  asm volatile(TF_FUSED_AMX_BYTES("0x78, 0x49, 0") : : "a"(&configuration) : "memory");
}
// sttilecfg
[[gnu::always_inline]] inline Configuration PresentConfiguration() {
  Configuration configuration = {};
  asm volatile(TF_FUSED_AMX_BYTES("0x79, 0x49, 0") : : "a"(&configuration) : "memory");
  return configuration;
}
// tilerelease
[[gnu::always_inline]] inline void Release() {
  asm volatile(TF_FUSED_AMX_BYTES("0x78, 0x49, 0xC0"));
}

// tilezero
template <int kTile>
[[gnu::always_inline]] inline void Clear() {
  asm volatile(TF_FUSED_AMX_BYTES("0x7B, 0x49, %c0") : : "i"(0xC0 | kTile << 3));
}

// Moves a tile from or to memory, as the prefix says. `stride` is the distance between its rows, in
// 32-bit words.
template <int kPrefix, int kTile>
[[gnu::always_inline]] inline void MoveTile(const void* memory, int64_t stride) {
  asm volatile(TF_FUSED_AMX_BYTES("%c2, 0x4B, %c3, 0x90")
               :
               : "a"(memory), "d"(stride), "i"(kPrefix), "i"(kTile << 3 | 4)
               : "memory");
}
// tileloadd
template <int kTile>
[[gnu::always_inline]] inline void LoadTile(const void* from, int64_t stride) {
  MoveTile<0x7B, kTile>(from, stride);
}
// tileloaddt1, for data that should not push other data out of L1
template <int kTile>
[[gnu::always_inline]] inline void StreamTile(const void* from, int64_t stride) {
  MoveTile<0x79, kTile>(from, stride);
}
// tilestored
template <int kTile>
[[gnu::always_inline]] inline void SaveTile(void* to, int64_t stride) {
  MoveTile<0x7A, kTile>(to, stride);
}

// tdpbf16ps: adds to sums[i][j], for every k, the dot product of the pairs left[i][k] and
// right[k][j].
template <int kSums, int kLeft, int kRight>
[[gnu::always_inline]] inline void AddProduct() {
  asm volatile(TF_FUSED_AMX_BYTES("%c0, 0x5C, %c1")
               :
               : "i"((15 - kRight) << 3 | 2), "i"(0xC0 | kSums << 3 | kLeft));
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
