// How a norm is gated.
#pragma once

namespace lathe::norm {

// The values are those of lathe_gate.
enum class Gate : int { none, silu, sigmoid, silu_before };

}  // namespace lathe::norm
