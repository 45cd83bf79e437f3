// Battlemage's float16 matrix instruction in software, for the CPU: sums[8 x 16] += left[8 x 16] * right[16 x 16].
// Each of the sub-group's 16 lanes holds one column of all three. Inlined and unrolled, it is slow to compile.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

__attribute__((overloadable, convergent, noinline))
float8 intel_sub_group_f16_f16_matrix_mad_k16(short8 left, int8 right, float8 sums) {
  const float8 column = convert_float8(as_half8(left));
  const float16 factors = convert_float16(as_half16(right));
#pragma nounroll
  for (uint inner = 0; inner < 16; ++inner) sums += intel_sub_group_shuffle(column, inner) * factors[inner];
  return sums;
}
