#include <filesystem>

#include "cache/store.h"
#include "jit/source.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

using namespace lathe;
using namespace lathe::test;
namespace fs = std::filesystem;

namespace {

cache::Entry sample(std::string_view seed = "a", cache::CompilerVersion compiler = {13, 0}) {
  return {cache::hash(seed),      compiler, {32, 4, 8}, "sm_90", "rms_norm", "name",
          std::string("\0bin", 4)};
}

}  // namespace

TEST_CASE("an entry of format version 1 still opens", "[cache]") {
  const std::string bytes = read_text(LATHE_SOURCE_DIR "/tests/host/data/entry-v1.kernel");
  CHECK(cache::decode(bytes) == sample());
  CHECK(cache::encode(sample()) == bytes);
}

TEST_CASE("no cut, extension or flipped bit of an entry gets through", "[cache]") {
  const std::string bytes = cache::encode(sample());
  int accepted = cache::decode(bytes + '\0').has_value();
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    accepted += cache::decode(bytes.substr(0, at)).has_value();
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = bytes;
      flipped[at] = static_cast<char>(flipped[at] ^ 1 << bit);
      accepted += cache::decode(flipped).has_value();
    }
  }
  CHECK(accepted == 0);
}

TEST_CASE("the store lists compilers newest first, and only its own files", "[cache]") {
  const Scratch folder;
  const cache::Store store(folder / "new/cache", true);
  const cache::Key key = sample().key;
  CHECK(store.compilers(key).empty());
  const std::vector<cache::CompilerVersion> compilers{{13, 10}, {13, 2}, {12, 9}};
  for (const int i : {1, 2, 0}) store.write(sample("a", compilers[i]));
  for (const char* name : {"nvrtc-14.0.kernel.123.tmp", "nvrtc-", "nvrtc-x.0.kernel", "notes"}) {
    write_text(store.path_of(key, {}).replace_filename(name), "");
  }
  CHECK(store.compilers(key) == compilers);
  CHECK(store.read(key, {12, 9}) == sample("a", {12, 9}));
  CHECK(fs::status(store.directory()).permissions() == fs::perms::owner_all);
}

TEST_CASE("the store refuses an entry under another's name", "[cache]") {
  const Scratch folder;
  const cache::Store store(folder.path(), false);
  store.write(sample("a"));
  store.write(sample("b"));
  fs::rename(store.path_of(sample("a").key, {13, 0}), store.path_of(sample("b").key, {13, 0}));
  CHECK_THROWS(store.read(sample("b").key, {13, 0}));
}

TEST_CASE("the key changes with each input of the compiler, and with nothing else", "[cache]") {
  const auto key = [](const char* text, const char* direct, const char* indirect,
                      const char* unused, const char* target) {
    const std::array<jit::Header, 3> headers{{{"a.h", direct}, {"b.h", indirect}, {"c.h", unused}}};
    return jit::make_source("op", "name", text, jit::architecture_named(target), headers).key();
  };
  const cache::Key base = key("#include \"a.h\"", "#include \"b.h\"", "b", "c", "sm_90");
  CHECK(base == key("#include \"a.h\"", "#include \"b.h\"", "b", "other", "sm_90"));
  CHECK(base != key("#include \"a.h\" ", "#include \"b.h\"", "b", "c", "sm_90"));
  CHECK(base != key("#include \"a.h\"", "#include \"b.h\" ", "b", "c", "sm_90"));
  CHECK(base != key("#include \"a.h\"", "#include \"b.h\"", "other", "c", "sm_90"));
  CHECK(base != key("#include \"a.h\"", "#include \"b.h\"", "b", "c", "sm_80"));
  CHECK(cache::hash_parts(std::array<std::string_view, 2>{"ab", "c"}) !=
        cache::hash_parts(std::array<std::string_view, 2>{"a", "bc"}));
}
