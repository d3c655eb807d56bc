// The tools' reports, printed for people.
#pragma once

#include "cli/verbs.h"

namespace lathe::cli {

// As JSON, with a line for each item of its last key, `list`.
std::string line_by_line(Json document, const char* list);

void print_warmup(const Json& report);
void print_check(const Json& report);
void print_tune(const Json& report);
void print_explain(const Json& report, bool with_configs);
void print_bench(const Json& report);
void print_cache(const Json& report);
void print_doctor(const Json& report);

// A string without its quotes, and a list with commas.
std::string plain(const Json& value);

}  // namespace lathe::cli
