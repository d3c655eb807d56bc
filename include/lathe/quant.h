/* Quantised outputs of the norms and of mHC. docs/quant.md has the formulas.
 *
 * The op's result, rounded to fp16 or bf16, is taken as M tokens of N columns in J groups. N is a
 * multiple of 8 and of the group. With `quant` set, `out` is optional, and these members count:
 *
 * - codes: output [tokens..., N] in e4m3 or int8, or in uint8 for their bytes. For NVFP4 it is
 *   uint8 [tokens..., N / 2]. One stride steps through the tokens, and each row is contiguous and
 *   8-byte aligned.
 * - scales: output, as scale_layout says. It is absent for LATHE_QUANT_FP8_TENSOR.
 * - given_scale: one fp32 on the device, positive and normal. It is the scale of
 *   LATHE_QUANT_FP8_TENSOR, and NVFP4's global one.
 * - quant_group: 32, 64 or 128 for LATHE_QUANT_FP8_GROUP; 0 means the format's own.
 * - power_of_two: nonzero rounds an fp32 scale up to one, before the division.
 * - max_floor: the least that an fp32 scale's maximum counts for; 0 means 1e-10.
 * - max_ceiling: optional, one fp32 on the device: the most that a token's maximum counts for. */
#ifndef LATHE_QUANT_H
#define LATHE_QUANT_H

typedef enum lathe_quant {
  LATHE_QUANT_NONE = 0,
  LATHE_QUANT_FP8_TENSOR = 1, /* e4m3, with a given scale */
  LATHE_QUANT_FP8_TOKEN = 2,  /* e4m3, with an fp32 scale for each token */
  LATHE_QUANT_FP8_GROUP = 3,  /* e4m3, with an fp32 scale for each 128 columns */
  LATHE_QUANT_INT8_TOKEN = 4, /* int8, with an fp32 scale for each token */
  LATHE_QUANT_MXFP8 = 5,      /* e4m3, with a power of two for each 32 columns */
  LATHE_QUANT_NVFP4 = 6       /* e2m1, with an e4m3 scale for each 16 columns */
} lathe_quant;

/* A scale as a byte is uint8 for a power of two, and e4m3 or uint8 for NVFP4. R is from M to the
 * next multiple of 128. Rows past M and groups past J get zeros. */
typedef enum lathe_scale_layout {
  LATHE_SCALES_ROWS = 0,    /* [tokens..., J] in fp32 or bytes, with any two strides */
  LATHE_SCALES_COLUMNS = 1, /* fp32 [R, J], with any strides */
  LATHE_SCALES_PACKED = 2,  /* int32 [R, ceil(J / 4)], with any strides: four bytes in each */
  LATHE_SCALES_SWIZZLED = 3 /* contiguous bytes in tiles, [M to 128s, J to 4s]; 16-byte aligned */
} lathe_scale_layout;

#endif
