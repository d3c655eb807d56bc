// Describes a prefill's tensors to the copy engine.
#pragma once

#include "delta/prefill/prefill.h"

namespace lathe::delta {

// Returns whether the copy engine can take this view.
bool map_view(TensorMap& map, const TokenView& view, const Sequences& all, int heads, int width);

// Leaves params.mapped at zero if some view cannot be described. Needs a current CUDA context.
void map_panels(PrefillParams& params, const RuleShape& shape);

// Points the maps at the tensors that params.rule now has.
void move_panel_maps(PrefillParams& params);

}  // namespace lathe::delta
