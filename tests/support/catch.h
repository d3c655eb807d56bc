// Catch2 version 2 (Debian 12) or 3 (Ubuntu 24.04).
#pragma once

#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <string>

// Shows the whole text when it fails.
#define CHECK_CONTAINS(text, part)                     \
  do {                                                 \
    const std::string& whole_text = (text);            \
    CAPTURE(whole_text);                               \
    CHECK(whole_text.find(part) != std::string::npos); \
  } while (false)
