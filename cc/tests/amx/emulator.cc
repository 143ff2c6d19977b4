// Lets the AMX kernels run on a processor without AMX. A program links this, or preloads it.
//
// Such a processor raises SIGILL at each tile instruction, and the handler here decodes it and does
// its work. So the very machine code that ships is tested, with its encodings and in the order that
// the optimiser gave it. It says nothing of speed, and is only as right as its reading of Intel's
// manual. It faults where the manual says that the processor does, and it plays Linux's part in the
// permission. A newly configured tile holds NaNs, not zeros, so that nothing can count on either.
//
// On a processor that has AMX it does nothing.
#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace {

constexpr int kTiles = 8, kMostRows = 16, kMostBytes = 64;

// One thread's registers. The configuration is kept as bytes, apart from the kernels' own struct.
struct State {
  uint8_t configuration[64];
  uint8_t tiles[kTiles][kMostRows][kMostBytes];

  int bytes(int tile) const {
    return configuration[16 + 2 * tile] | configuration[17 + 2 * tile] << 8;
  }
  int rows(int tile) const { return configuration[48 + tile]; }
  bool has(int tile) const { return tile < kTiles && rows(tile) > 0 && bytes(tile) % 4 == 0; }
};
[[gnu::tls_model("initial-exec")]] thread_local State state;
std::atomic<bool> has_permission;
bool emulates;

// Null, or why the processor would fault.
using Fault = const char*;

Fault Configure(const uint8_t* from) {
  std::memset(state.tiles, 0xFF, sizeof state.tiles);
  std::memset(state.configuration, 0, sizeof state.configuration);
  if (!from || from[0] == 0) return nullptr;
  if (from[0] != 1) return "no such palette";
  std::memcpy(state.configuration, from, sizeof state.configuration);
  for (int i = 1; i < 16; ++i) {
    if (from[i]) return "the start row or a reserved byte is not zero";
  }
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = state.rows(tile), bytes = state.bytes(tile);
    if (rows > (tile < kTiles ? kMostRows : 0) || bytes > kMostBytes || !rows != !bytes) {
      return "the palette has no such tile";
    }
  }
  return nullptr;
}

void Move(int tile, uint8_t* memory, int64_t stride, bool stores) {
  if (!stores) std::memset(state.tiles[tile], 0, sizeof state.tiles[tile]);
  for (int row = 0; row < state.rows(tile); ++row) {
    uint8_t *own = state.tiles[tile][row], *other = memory + row * stride;
    std::memcpy(stores ? other : own, stores ? own : other, state.bytes(tile));
  }
}

// The even and the odd terms are summed apart, and from zero. Subnormal numbers count as zero.
[[gnu::target("avx2,fma")]] Fault AddProduct(int c, int a, int b) {
  if (!state.has(a) || !state.has(b)) return "a factor's tile is not configured";
  if (c == a || c == b || a == b) return "a product names one tile twice";
  if (state.rows(c) != state.rows(a) || state.bytes(c) != state.bytes(b) ||
      state.bytes(a) != 4 * state.rows(b)) {
    return "the shapes of a product do not match";
  }
  _mm_setcsr(0x9FC0);  // The thread's own mode comes back when the handler returns.
  const __m256 high_half = _mm256_castsi256_ps(_mm256_set1_epi32(~0xFFFF));
  for (int row = 0; row < state.rows(c); ++row) {
    for (int byte = 0; byte < state.bytes(c); byte += 32) {
      __m256 even = {}, odd = {};
      for (int k = 0; k < state.rows(b); ++k) {
        int pair;
        std::memcpy(&pair, &state.tiles[a][row][4 * k], sizeof pair);
        const __m256i x = _mm256_set1_epi32(pair);
        const __m256i y = _mm256_loadu_si256(reinterpret_cast<__m256i*>(&state.tiles[b][k][byte]));
        even = _mm256_fmadd_ps(_mm256_castsi256_ps(_mm256_slli_epi32(x, 16)),
                               _mm256_castsi256_ps(_mm256_slli_epi32(y, 16)), even);
        odd = _mm256_fmadd_ps(_mm256_and_ps(_mm256_castsi256_ps(x), high_half),
                              _mm256_and_ps(_mm256_castsi256_ps(y), high_half), odd);
      }
      float* const sums = reinterpret_cast<float*>(&state.tiles[c][row][byte]);
      _mm256_storeu_ps(sums, _mm256_loadu_ps(sums) + (even + odd));
    }
  }
  return nullptr;
}

// Every tile instruction has a three-byte VEX prefix for the opcode map 0F38, an opcode, and a
// ModRM byte.
bool IsTileInstruction(const uint8_t* code) {
  return code[0] == 0xC4 && (code[1] & 0x1F) == 2 && (code[2] & 0x84) == 0 &&
         (code[3] == 0x49 || code[3] == 0x4B || code[3] == 0x5C);
}

struct Instruction {
  // The opcode, after the legacy prefix that the VEX prefix stands for.
  int operation;
  // The fields of the three register operands.
  int reg, rm, vvvv;
  // The memory operand: a base with its displacement, and a scaled index. Null if there is none.
  uint8_t* address = nullptr;
  int64_t stride = 0;
  int length = 5;
};

Instruction Decode(const uint8_t* code, const greg_t* registers) {
  constexpr int kPrefixes[] = {0, 0x66, 0xF3, 0xF2};
  constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                REG_R12, REG_R13, REG_R14, REG_R15};
  // The prefix holds the fourth bits of three register numbers, inverted.
  const auto number = [&](int low_bits, int bit) {
    return (low_bits & 7) | (~code[1] >> bit & 1) << 3;
  };
  Instruction x = {kPrefixes[code[2] & 3] << 8 | code[3], number(code[4] >> 3, 7),
                   number(code[4], 5), ~code[2] >> 3 & 15};
  const int mode = code[4] >> 6;
  if (mode == 3) return x;
  int base = x.rm;
  if (base % 8 == 4) {
    const int sib = code[x.length++], index = number(sib >> 3, 6);
    base = number(sib, 5);
    x.stride = index == 4 ? 0 : registers[kRegisters[index]] * (1 << (sib >> 6));
  }
  int32_t displacement = 0;
  if (mode == 1) displacement = static_cast<int8_t>(code[x.length++]);
  if (mode == 2) std::memcpy(&displacement, code + x.length, 4), x.length += 4;
  x.address = reinterpret_cast<uint8_t*>(registers[kRegisters[base]] + displacement);
  return x;
}

Fault Execute(const Instruction& x) {
  enum {
    kConfigureOrRelease = 0x49,
    kStoreConfiguration = 0x6649,
    kZero = 0xF249,
    kLoad = 0xF24B,
    kStreamingLoad = 0x664B,
    kStore = 0xF34B,
    kBFloat16Product = 0xF35C,
  };
  if (x.operation == kConfigureOrRelease) return Configure(x.address);
  if (x.operation == kStoreConfiguration) {
    std::memcpy(x.address, state.configuration, sizeof state.configuration);
    return nullptr;
  }
  if (!has_permission) return "Linux has not been asked for the tiles";
  if (!state.has(x.reg)) return "a tile is not configured";
  switch (x.operation) {
    case kZero:
      std::memset(state.tiles[x.reg], 0, sizeof state.tiles[x.reg]);
      return nullptr;
    case kLoad:
    case kStreamingLoad:
    case kStore:
      Move(x.reg, x.address, x.stride, x.operation == kStore);
      return nullptr;
    case kBFloat16Product:
      return AddProduct(x.reg, x.rm, x.vvvv);
    default:
      return "an unknown instruction";
  }
}

void OnIllegalInstruction(int, siginfo_t*, void* context) {
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto next = [&] { return reinterpret_cast<const uint8_t*>(registers[REG_RIP]); };
  Fault fault = IsTileInstruction(next()) ? nullptr : "not a tile instruction";
  // A signal takes longer than an instruction, so those that follow are done at once.
  while (!fault && IsTileInstruction(next())) {
    const Instruction instruction = Decode(next(), registers);
    fault = Execute(instruction);
    if (!fault) registers[REG_RIP] += instruction.length;
  }
  if (!fault) return;
  for (const char* text : {"AMX emulator: ", fault, "\n"}) {
    if (write(STDERR_FILENO, text, std::strlen(text)) < 0) break;
  }
  // The instruction runs again, and now ends the program.
  signal(SIGILL, SIG_DFL);
}

// Returns 0 or the negated error, as a system call does.
long RequestPermission() {
  // A signal's frame would hold 8 KB of tiles beside the other registers.
  constexpr size_t kLeastSignalStack = 11 << 10;
  stack_t stack;
  sigaltstack(nullptr, &stack);
  if (!(stack.ss_flags & SS_DISABLE) && stack.ss_size < kLeastSignalStack) return -ENOSPC;
  has_permission = true;
  return 0;
}

long SystemCall(long number, const long (&x)[6]) {
  register long r10 asm("r10") = x[3], r8 asm("r8") = x[4], r9 asm("r9") = x[5];
  asm volatile("syscall"
               : "+a"(number)
               : "D"(x[0]), "S"(x[1]), "d"(x[2]), "r"(r10), "r"(r8), "r"(r9)
               : "rcx", "r11", "memory");
  return number;
}

[[gnu::constructor]] void Install() {
  unsigned a, b, c, d;
  emulates = !(__get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 22 & 1);
  if (!emulates) return;
  struct sigaction action = {};
  action.sa_sigaction = OnIllegalInstruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace

extern "C" {

[[gnu::visibility("default")]] bool TfFusedProcessorHasAmx() { return true; }

// Stands in for the C library's, which also passes on six arguments however many there are.
[[gnu::visibility("default"), gnu::no_sanitize_address]] long syscall(long number, ...) noexcept {
  long arguments[6];
  va_list list;
  va_start(list, number);
  for (long& argument : arguments) argument = va_arg(list, long);
  va_end(list);
  const bool asks = number == SYS_arch_prctl && arguments[0] == 0x1023 && arguments[1] == 18;
  const long result = emulates && asks ? RequestPermission() : SystemCall(number, arguments);
  if (result >= 0 || result < -4095) return result;
  errno = static_cast<int>(-result);
  return -1;
}

}  // extern "C"
#endif
