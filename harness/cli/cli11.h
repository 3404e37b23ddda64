// CLI11 with declarations only; cli11.cpp compiles its functions once for all commands.
#pragma once

#ifndef CLI11_COMPILE
#define CLI11_COMPILE
#endif
#include <CLI/CLI.hpp>
