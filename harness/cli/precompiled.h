// The slow headers that the commands share.
#pragma once

#include "harness/cli/cli11.h"
#include "harness/core/precompiled.h"
