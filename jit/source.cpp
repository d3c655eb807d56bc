#include "jit/source.h"

#include <algorithm>
#include <utility>

namespace lathe::jit {
namespace {

void add_included(std::string_view text, std::span<const Header> available,
                  std::vector<Header>& used) {
  constexpr std::string_view kDirective = "#include \"";
  for (std::size_t at = text.find(kDirective); at != std::string_view::npos;
       at = text.find(kDirective)) {
    text.remove_prefix(at + kDirective.size());
    const std::string_view name = text.substr(0, text.find('"'));
    const auto is_named = [&](const Header& header) { return header.name == name; };
    const auto header = std::find_if(available.begin(), available.end(), is_named);
    if (header == available.end() || std::any_of(used.begin(), used.end(), is_named)) continue;
    used.push_back(*header);
    add_included(header->text, available, used);
  }
}

}  // namespace

cache::Key Source::key() const {
  std::vector<std::string_view> parts(options.begin(), options.end());
  parts.emplace_back(text);
  for (const Header& header : headers) {
    parts.emplace_back(header.name);
    parts.emplace_back(header.text);
  }
  return cache::hash_parts(parts);
}

Source make_source(std::string op, std::string name, std::string text,
                   const Architecture& architecture, std::span<const Header> available) {
  Source source{std::move(op), std::move(name), std::move(text), {}, {}, &architecture};
  add_included(source.text, available, source.headers);
  // wgmma needs sm_90a.
  const char* suffix = architecture.has_warp_groups() ? "a" : "";
  const Architecture& card = *compiled_for(&architecture);
  source.options = {std::string("--gpu-architecture=") + card.name + suffix, "--std=c++20",
                    "--device-as-default-execution-space", "--minimal", "--fmad=false"};
  if (&card != &architecture)
    source.options.push_back("-DLATHE_ARCH=" + std::to_string(10 * architecture.number()));
  return source;
}

}  // namespace lathe::jit
