/* lathe: GPU kernels for language models, compiled for the exact shape. Include this header. */
#ifndef LATHE_LATHE_H
#define LATHE_LATHE_H

#include "lathe/beam.h"
#include "lathe/conv_backward.h"
#include "lathe/core.h"
#include "lathe/delta.h"
#include "lathe/delta_backward.h"
#include "lathe/delta_layer.h"
#include "lathe/delta_replay.h"
#include "lathe/kernel.h"
#include "lathe/mhc.h"
#include "lathe/mhc_backward.h"
#include "lathe/norm.h"
#include "lathe/ops.h"
#include "lathe/quant.h"
#include "lathe/tools.h"

#endif
