// Catch2 for tests that use LibTorch, whose own CHECK would otherwise replace Catch2's with one that aborts.
#pragma once

#include "reference/precompiled.h"
#undef CHECK

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
