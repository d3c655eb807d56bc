#include "tools/documents/record.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <thread>

#include "cache/files.h"
#include "tools/documents/manifest.h"

namespace lathe::tools {
namespace {

namespace fs = std::filesystem;
// Its objects are equal whatever the order of their keys.
using Unordered = nlohmann::json;

// The kernel drops it when its owner dies. One that has stopped only costs the others a warning.
class FileLock {
 public:
  explicit FileLock(const fs::path& path) {
    using namespace std::chrono_literals;
    const auto deadline = std::chrono::steady_clock::now() + 5s;
    while (!try_lock(path)) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("it stays locked");
      std::this_thread::sleep_for(1ms);
    }
  }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  // A child that was forked meanwhile would keep a lock that is only closed.
  ~FileLock() {
    ::flock(file_, LOCK_UN);
    ::close(file_);
  }

 private:
  // A writer replaces the file, so the one that is locked must still have the name.
  bool try_lock(const fs::path& path) {
    file_ = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    if (file_ < 0) throw std::system_error(errno, std::generic_category());
    const int error = ::flock(file_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    struct stat locked {};
    struct stat named {};
    if (error == 0 && ::fstat(file_, &locked) == 0 && ::stat(path.c_str(), &named) == 0 &&
        locked.st_ino == named.st_ino) {
      return true;
    }
    ::close(file_);
    if (error == 0 || error == EWOULDBLOCK || error == EINTR) return false;
    throw std::system_error(error, std::generic_category(), "cannot lock it");
  }

  int file_ = -1;
};

bool reads_as(const std::string& text, const Unordered& wanted) {
  try {
    return Unordered(parse_document(text)) == wanted;
  } catch (const Error&) {
    return false;
  }
}

// The text is added to, not written anew, so that a person's comments and layout stay.
std::string with_entry(const std::string& text, const std::string& list, const std::string& entry) {
  Unordered wanted(parse_document(text));
  const bool has_list = wanted.contains(list);
  Unordered& entries = wanted[list];
  if (std::ranges::count(entries, Unordered::parse(entry)) > 0) return text;
  const std::string added = has_list ? "\n    " + entry + (entries.empty() ? "\n  " : ",")
                                     : "\n  \"" + list + "\": [\n    " + entry + "\n  ],";
  if (!has_list) entries = Unordered::array();
  entries.insert(entries.begin(), Unordered::parse(entry));
  // The right place is the one that gives the wanted document. Others may be in comments or
  // strings.
  const std::string landmark = has_list ? "\"" + list + "\"" : "{";
  std::string lower = text;
  for (char& letter : lower)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  std::size_t at = lower.find(landmark);
  for (int tries = 0; tries < 16 && at != std::string::npos;
       ++tries, at = lower.find(landmark, at + 1)) {
    std::string result = text;
    result.insert((has_list ? text.find('[', at) : at) + 1, added);
    if (result.size() > kMaxDocumentBytes) reject("it would be larger than 1 MiB");
    if (reads_as(result, wanted)) return result;
  }
  reject("there is no place for an entry in it; is it saved as UTF-8?");
}

}  // namespace

void record(jit::Runtime& runtime, const char* list, const std::string& entry) {
  if (!runtime.is_first_mention(entry)) return;
  const fs::path& named = runtime.binaries().settings().record;
  try {
    const fs::path path = fs::weakly_canonical(named);
    const fs::file_status status = fs::status(path);
    if (fs::exists(status) && !fs::is_regular_file(status))
      throw std::runtime_error("it is no plain file");
    cache::make_directories(path.parent_path(), fs::perms::all);
    const FileLock lock(path);
    std::string before = read_document({path.c_str(), nullptr});
    if (before.empty()) before = "{\n  \"version\": 1,\n  \"ops\": []\n}\n";
    at_place("it is no manifest", [&] { check_manifest(before, named.parent_path()); });
    const std::string after = with_entry(before, list, entry);
    if (after == before) return;
    at_place("with one more entry", [&] { check_manifest(after, named.parent_path()); });
    cache::write_file_atomically(path, after);
  } catch (const std::runtime_error& error) {
    runtime.binaries().log(LATHE_LOG_WARNING,
                           concat("cannot record in ", named.string(), ": ", error.what()));
  }
}

}  // namespace lathe::tools
