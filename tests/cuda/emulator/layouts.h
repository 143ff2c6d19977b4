// Which lane holds which element in the matrix instructions. check_layouts.cc holds these against
// CuTe, so that one misreading of the PTX manual cannot sit in both the kernels and the emulator.
#pragma once

namespace tf_fused::emulator {

struct Position {
  int row;
  int column;
};

// mma.m16n8k16, as c[16, 8] += a[16, 16] * transpose(b[8, 16]). Elements are counted through a
// lane's registers, low half first.
constexpr Position InA(int lane, int element) {
  return {lane / 4 + element / 2 % 2 * 8, lane % 4 * 2 + element % 2 + element / 4 * 8};
}
constexpr Position InB(int lane, int element) {
  return {lane / 4, lane % 4 * 2 + element % 2 + element / 2 * 8};
}
constexpr Position InC(int lane, int element) {
  return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2};
}

// ldmatrix.x4. The row is the lane whose pointer the element comes from.
constexpr Position LoadedFrom(int lane, int element, bool transposed) {
  const int first_row = element / 2 * 8, group = lane / 4, within = lane % 4 * 2 + element % 2;
  return transposed ? Position{first_row + within, group} : Position{first_row + group, within};
}

}  // namespace tf_fused::emulator
