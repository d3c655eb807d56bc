// Names what a call needs as an entry of a manifest: in LATHE_RECORD's file, and on a miss.
#pragma once

#include <string>

#include "base/error.h"
#include "jit/runtime.h"

namespace lathe::jit {

// Calls load(). entry() gives the text, and is called only where that is needed.
template <class Entry, class Load>
void with_manifest_entry(Runtime& runtime, const DeviceScope& scope, const char* list,
                         const Entry& entry, const Load& load) {
  const Runtime::Recorder record = runtime.recorder();
  try {
    load();
  } catch (const Error& error) {
    if (error.status() != LATHE_ERROR_NOT_CACHED) throw;
    if (record != nullptr) record(runtime, list, entry());
    fail(error.status(), error.what(), ". Run lathe warmup --target ",
         scope.device().architecture->name, " on this manifest: {\"version\":1,\"", list, "\":[",
         entry(), "]}");
  }
  if (record != nullptr) record(runtime, list, entry());
}

}  // namespace lathe::jit
