#include "ops/tooling/manifest.h"

#include <algorithm>
#include <system_error>

#include "cache/files.h"
#include "jit/error.h"
#include "jit/text.h"
#include "ops/tooling/fields.h"

namespace lathe::tooling {
namespace {

constexpr const char* kExample =
    R"({"version": 1, "ops": [{"op": "rms_norm", "hidden": [4096, 7168], "dtype": "bf16"}]})";

enum class Use { manifest, problem };

template <class Function>
void at_place(const std::string& place, const Function& function) {
  try {
    function();
  } catch (const Error& error) {
    fail(error.status(), place, ": ", error.what());
  }
}

// JSON has no comments, so people write keys such as "_note".
void check_keys(const Json& object, const std::vector<std::string_view>& known) {
  for (auto item = object.begin(); item != object.end(); ++item) {
    const std::string& key = item.key();
    if (key.starts_with('_') || key == "comment" || key == "$schema") continue;
    if (std::find(known.begin(), known.end(), key) == known.end())
      reject_unknown("key", key, known);
  }
}

std::vector<Json> listed(const Json& value, std::string_view key, Use use) {
  if (!value.is_array()) return std::vector<Json>(1, value);
  if (use == Use::problem) reject("\"", key, "\" must be a single value, got ", excerpt(value));
  if (value.empty()) reject("\"", key, "\" is an empty list");
  return {value.begin(), value.end()};
}

const ops::Op& op_named(const Json& value) {
  const std::string name = value.is_string() ? folded(value.get<std::string>()) : excerpt(value);
  std::vector<std::string_view> names;
  for (const ops::Op& op : ops::registry()) {
    if (op.name == name) return op;
    names.emplace_back(op.name);
  }
  reject_unknown("op", name, names);
}

void expand_op(const ops::Op& op, const Json& entry, Use use, std::vector<ops::Spec>& specs) {
  std::vector<std::string_view> keys{"op"};
  for (const ops::Field& field : op.fields) {
    if (use == Use::problem || !field.run_time) {
      keys.emplace_back(field.name);
    } else if (entry.contains(field.name)) {
      reject("\"", field.name, "\" has no place in a manifest: warm-up covers every value of it");
    }
  }
  check_keys(entry, keys);

  std::vector<std::vector<std::int64_t>> choices;
  std::size_t count = 1;
  for (const ops::Field& field : op.fields) {
    std::vector<std::int64_t>& values = choices.emplace_back();
    if (!entry.contains(field.name)) {
      if (field.fallback == ops::Field::kRequired) reject(op.name, " needs \"", field.name, "\"");
      values.push_back(field.fallback);
      continue;
    }
    for (const Json& value : listed(entry[field.name], field.name, use)) {
      values.push_back(parse_value(field, value));
    }
    count = std::min(count * values.size(), kMaxSpecs + 1);
  }
  if (specs.size() + count > kMaxSpecs) {
    reject("the lists multiply out to more than ", kMaxSpecs, " problems");
  }
  for (std::size_t number = 0; number < count; ++number) {
    ops::Spec& spec = specs.emplace_back(ops::Spec{&op, {}});
    std::size_t period = count;
    for (const std::vector<std::int64_t>& values : choices) {
      period /= values.size();
      spec.values.push_back(values[number / period % values.size()]);
    }
    // Planning refuses fields that do not go together, while their place is still known.
    op.plan(spec, jit::typical_target(jit::architectures().front()), nullptr);
  }
}

void expand_entry(const Json& entry, Use use, std::vector<ops::Spec>& specs) {
  if (!entry.is_object() || !entry.contains("op")) {
    reject("expected an object with the key \"op\", got ", excerpt(entry));
  }
  for (const Json& name : listed(entry["op"], "op", use)) {
    expand_op(op_named(name), entry, use, specs);
  }
}

void expand_document(const Json& document, std::vector<ops::Spec>& specs) {
  if (!document.is_object()) reject("expected an object such as ", kExample);
  // First, since a later version may have other keys.
  if (document.contains("version") && document["version"] != kManifestVersion &&
      document["version"] != std::to_string(kManifestVersion)) {
    reject("\"version\" is ", excerpt(document["version"]), ", but this lathe reads version ",
           kManifestVersion);
  }
  check_keys(document, {"version", "ops"});
  if (!document.contains("version")) reject("\"version\" is missing, as in ", kExample);
  if (!document.contains("ops") || !document["ops"].is_array()) {
    reject("\"ops\" must be a list, as in ", kExample);
  }
  for (std::size_t i = 0; i < document["ops"].size(); ++i) {
    at_place(concat("ops[", i, "]"),
             [&] { expand_entry(document["ops"][i], Use::manifest, specs); });
  }
}

std::string text_of(const lathe_manifest& manifest) {
  if (manifest.text != nullptr) return manifest.text;
  if (manifest.path == nullptr) reject("it has neither a path nor text");
  try {
    return cache::read_file(manifest.path, kMaxDocumentBytes);
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::file_too_large) reject("it is larger than 1 MiB");
    reject(error.code().message());
  }
}

}  // namespace

void read_manifest(const lathe_manifest& manifest, std::vector<ops::Spec>& specs) {
  at_place(manifest.path == nullptr ? "manifest" : manifest.path,
           [&] { expand_document(parse_document(text_of(manifest)), specs); });
}

ops::Spec parse_problem(const char* text) {
  if (text == nullptr) reject("problem is null");
  std::vector<ops::Spec> specs;
  at_place("problem", [&] { expand_entry(parse_document(text), Use::problem, specs); });
  return specs.front();
}

}  // namespace lathe::tooling
