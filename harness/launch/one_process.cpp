#include <algorithm>

#include "harness/core/files.h"
#include "harness/launch/job.h"

namespace gradparity::launch {
namespace {

struct Kind {
  Strings names;   // of the program or its module
  Strings counts;  // flags that give a number of processes
  bool insist;     // add the first if none is given, since its default is every device
};

// Flags after the script's name are the script's.
bool is_script(const std::string& word) {
  return word.ends_with(".py") || word == "--module" || Path(word).filename().string().starts_with("python");
}

}  // namespace

Strings as_one_process(Strings command) {
  static const std::vector<Kind> kKinds{
      {{"mpirun", "mpiexec", "orterun", "prterun"}, {"-n", "-np", "--n", "--np", "-c", "-N", "-ppn"}, true},
      {{"deepspeed", "ds", "deepspeed.launcher.runner"}, {"--num_gpus", "--num_accelerators"}, true},
      {{"accelerate"}, {"--num_processes", "--num-processes"}, false},
  };
  for (auto word = command.begin(); word != command.end() && !word->ends_with(".py"); ++word) {
    const auto kind = std::ranges::find_if(
        kKinds, [&](const Kind& each) { return std::ranges::count(each.names, Path(*word).filename().string()) > 0; });
    if (kind == kKinds.end()) continue;
    const auto end = std::find_if(word + 1, command.end(), is_script);
    // With that flag accelerate refuses one process, and goes through torchrun.
    if (std::find(word, end, "--multi_gpu") != end) return command;
    bool given = false;
    for (auto flag = word + 1; flag != end; ++flag) {
      const std::string name = flag->substr(0, flag->find('='));
      if (std::ranges::count(kind->counts, name) == 0) continue;
      given = true;
      if (name != *flag)
        *flag = name + "=1";
      else if (flag + 1 != end)
        *(flag + 1) = "1";
    }
    if (!given && kind->insist) command.insert(word + 1, {kind->counts[0], "1"});
    return command;
  }
  return command;
}

}  // namespace gradparity::launch
