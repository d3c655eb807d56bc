#include "tests/support/backend.h"
#include "tests/support/catch_runner.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (!lathe::test::choose_backend()) return lathe::test::kExitSkipped;
  const lathe::jit::DeviceScope scope(lathe::jit::device_at(0));
  return lathe::test::run_tests(argc, argv);
}
