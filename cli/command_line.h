// The command line of `lathe`.
#pragma once

namespace lathe::cli {

// Returns the exit code.
int run_command_line(int argc, const char* const* argv);

}  // namespace lathe::cli
