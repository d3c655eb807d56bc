#include "tools/documents/manifest.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "tools/documents/combinations.h"
#include "tools/documents/fields.h"
#include "tools/documents/template_entry.h"

namespace lathe::tools {
namespace {

enum class Use { manifest, problem };

std::vector<Json> listed(const Json& value, std::string_view key, Use use) {
  if (!value.is_array()) return std::vector<Json>(1, value);
  if (use == Use::problem) reject("\"", key, "\" must be a single value, got ", excerpt(value));
  if (value.empty()) reject("\"", key, "\" is an empty list");
  return {value.begin(), value.end()};
}

// The key that the entry has for this field, or null.
const char* key_in(const Json& entry, const Field& field) {
  if (field.alias == nullptr || !entry.contains(field.alias))
    return entry.contains(field.name) ? field.name : nullptr;
  if (entry.contains(field.name))
    reject("\"", field.alias, "\" is another name of \"", field.name, "\"; give only one");
  return field.alias;
}

std::vector<std::int64_t> values_of(const ops::Op& op, const Field& field, const Json& entry,
                                    Use use) {
  const char* key = key_in(entry, field);
  if (key == nullptr) {
    if (field.fallback == Field::kRequired) reject(op.name, " needs \"", field.name, "\"");
    return {field.fallback};
  }
  std::vector<std::int64_t> values;
  for (const Json& value : listed(entry[key], key, use))
    values.push_back(parse_value(field, value));
  return values;
}

void expand_op(const ops::Op& op, const Json& entry, Use use, std::vector<ManifestEntry>& entries) {
  std::vector<std::string_view> keys{"op"};
  for (const Field& field : op.fields) {
    if (use == Use::problem || field.role == Field::Role::key) {
      keys.emplace_back(field.name);
      if (field.alias != nullptr) keys.emplace_back(field.alias);
    } else if (entry.contains(field.name)) {
      reject("\"", field.name, "\" has no place in a manifest: warm-up covers every value of it");
    }
  }
  if (use == Use::manifest) keys.emplace_back("config");
  check_keys(entry, keys);
  const std::string config = entry.contains("config") ? text_at(entry, "config") : "";

  Combinations<std::int64_t> all;
  for (const Field& field : op.fields) all.add_list(values_of(op, field, entry, use));
  const std::size_t count = all.count(kMaxProblems);
  if (entries.size() + count > kMaxProblems) {
    reject("the lists multiply out to more than ", kMaxProblems, " problems");
  }
  for (std::size_t number = 0; number < count; ++number)
    entries.push_back({ops::Problem(op, all[number]), config});
}

void expand_entry(const Json& entry, Use use, std::vector<ManifestEntry>& entries) {
  if (!entry.is_object() || !entry.contains("op")) {
    reject("expected an object with the key \"op\", got ", excerpt(entry));
  }
  for (const Json& name : listed(entry["op"], "op", use)) {
    expand_op(op_named(name), entry, use, entries);
  }
}

void expand_document(const Json& document, const std::filesystem::path& folder,
                     Manifest& manifest) {
  check_version(document, kManifestVersion, kManifestExample);
  check_keys(document, {"version", "ops", "templates"});
  if (!document.contains("version")) reject("\"version\" is missing, as in ", kManifestExample);
  if (document.contains("ops") ? !document["ops"].is_array() : !document.contains("templates")) {
    reject("\"ops\" must be a list, as in ", kManifestExample);
  }
  for_each_at(document, "ops",
              [&](const Json& entry) { expand_entry(entry, Use::manifest, manifest.entries); });
  for_each_at(document, "templates",
              [&](const Json& entry) { expand_template(entry, folder, manifest); });
}

}  // namespace

Manifest read_manifests(const lathe_manifest* files, std::size_t count) {
  if (files == nullptr && count > 0) reject("manifests is null");
  Manifest manifest;
  for (const lathe_manifest& file : std::span(files, count)) {
    const std::filesystem::path path = file.path == nullptr ? "manifest" : file.path;
    const bool has_folder = file.text == nullptr && path != "/dev/stdin";
    at_place(path, [&] {
      expand_document(parse_document(read_document(file)), has_folder ? path.parent_path() : "",
                      manifest);
    });
  }
  return manifest;
}

void check_manifest(std::string_view text, const std::filesystem::path& folder) {
  Manifest unused;
  expand_document(parse_document(text), folder, unused);
}

const ops::Op& op_named(const Json& value) {
  const std::string name = value.is_string() ? folded(value.get<std::string>()) : excerpt(value);
  if (const ops::Op* op = ops::find_op(name)) return *op;
  std::vector<std::string_view> names;
  for (const ops::Op* op : ops::registry()) names.emplace_back(op->name);
  reject_unknown("op", name, names);
}

ops::Problem problem_of(const Json& problem) {
  std::vector<ManifestEntry> entries;
  expand_entry(problem, Use::problem, entries);
  return entries.front().problem;
}

ops::Problem parse_problem(const char* text) {
  if (text == nullptr) reject("problem is null");
  return at_place("problem", [&] { return problem_of(parse_document(text)); });
}

}  // namespace lathe::tools
