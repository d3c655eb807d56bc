#pragma once

namespace lathe::test {

int run_tests(int argc, char** argv);

}  // namespace lathe::test
