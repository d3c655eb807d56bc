#define CATCH_CONFIG_RUNNER
#include "tests/support/catch_runner.h"

#include "tests/support/catch.h"

int lathe::test::run_tests(int argc, char** argv) {
  // The count of failures could pass for the code that means "skipped".
  return Catch::Session().run(argc, argv) == 0 ? 0 : 1;
}
