#include "jit/spread.h"

#include "tests/support/catch.h"

using namespace lathe::jit;

TEST_CASE("spreading holds an SM to its share, and still fits the grid in one wave", "[planner]") {
  for (const Architecture& architecture : architectures()) {
    const unsigned sm_bytes = architecture.max_shared_bytes + 1024;
    for (const unsigned sms : {1, 14, 114, 132}) {
      const Target target{&architecture, static_cast<int>(sms)};
      int spread = 0;
      int wrong = 0;
      for (unsigned resident = 0; resident <= 24; ++resident) {
        for (unsigned blocks = 1; blocks <= 30 * sms; ++blocks) {
          const unsigned bytes = spreading_bytes(target, blocks, resident);
          if (bytes == 0) continue;
          ++spread;
          const unsigned fit = sm_bytes / (bytes + 1024);
          const bool is_share = fit * sms >= blocks && (fit - 1) * sms < blocks;
          wrong +=
              is_share && fit < resident && bytes <= most_spreading_bytes(architecture) ? 0 : 1;
        }
      }
      CAPTURE(architecture.name, sms);
      CHECK(spread > 0);
      CHECK(wrong == 0);
    }
  }
}

TEST_CASE("spreading leaves a grid alone unless there is room for one to two of it", "[planner]") {
  const Target h100 = typical_target(architecture_named("sm_90"));
  CHECK(spreading_bytes(h100, 385, 5) > 0);
  CHECK(spreading_bytes(h100, 330, 5) == 0);
  CHECK(spreading_bytes(h100, 660, 5) == 0);
  CHECK(spreading_bytes(h100, 0xffffffff, 32) == 0);
}
