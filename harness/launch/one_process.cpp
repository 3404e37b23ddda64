#include <algorithm>

#include "harness/core/files.h"
#include "harness/launch/job.h"

namespace gradparity::launch {
namespace {

struct Kind {
  Strings names;    // of the program or its module
  Strings counts;   // flags that say how many processes, or which
  Strings instead;  // what replaces those; if empty, each is set to 1
};

// Flags after the script's name are the script's.
bool is_script(const std::string& word) {
  return word.ends_with(".py") || word == "--module" || Path(word).filename().string().starts_with("python");
}

// The flags up to srun's program, without those that say how many tasks, or where. Returns where that program is.
Strings::const_iterator one_task(Strings::const_iterator flag, Strings::const_iterator end, Strings& kept) {
  static const Strings kCounts{
      "-n", "--ntasks",   "-N", "--nodes", "--ntasks-per-node", "--tasks-per-node", "--ntasks-per-gpu",
      "-w", "--nodelist", "-G", "--gpus"};
  static const Strings kSwitches{"-l",
                                 "--label",
                                 "-u",
                                 "--unbuffered",
                                 "-K",
                                 "--kill-on-bad-exit",
                                 "-O",
                                 "--overcommit",
                                 "--overlap",
                                 "--exclusive",
                                 "--exact",
                                 "-v",
                                 "--verbose",
                                 "-Q",
                                 "--quiet",
                                 "-s",
                                 "--oversubscribe",
                                 "--pty",
                                 "-k",
                                 "--no-kill",
                                 "-E",
                                 "--preserve-env"};
  kept.insert(kept.end(), {"--nodes=1", "--ntasks=1", "--ntasks-per-node=1"});
  while (flag != end && flag->starts_with('-')) {
    const std::string name = flag->starts_with("--") ? flag->substr(0, flag->find('=')) : flag->substr(0, 2);
    const bool has_value_apart =
        name == *flag && std::ranges::count(kSwitches, name) == 0 && flag + 1 != end && !flag[1].starts_with('-');
    const auto next = flag + (has_value_apart ? 2 : 1);
    if (name == "-G" || name == "--gpus") kept.emplace_back("--gpus=1");
    if (std::ranges::count(kCounts, name) == 0) kept.insert(kept.end(), flag, next);
    flag = next;
  }
  return flag;
}

}  // namespace

Strings as_one_process(Strings command, bool has_gpu) {
  // deepspeed ignores CUDA_VISIBLE_DEVICES if it is given any of these, and would take GPU 0.
  static const Strings kDeepSpeeds{"--num_gpus", "--num_accelerators", "--num_nodes", "--include", "-i", "--exclude",
                                   "-e",         "--hostfile",         "-H"};
  const std::vector<Kind> kinds{
      {{"mpirun", "mpiexec", "orterun", "prterun"}, {"-n", "-np", "--n", "--np", "-c", "-N", "-ppn"}, {"-n", "1"}},
      {{"deepspeed", "ds", "deepspeed.launcher.runner"},
       kDeepSpeeds,
       has_gpu ? Strings{"--hostfile", ""} : Strings{"--hostfile", "", "--num_gpus", "1"}},
      // With several GPUs accelerate goes through torchrun. For one process it would start no process group.
      {{"accelerate"}, has_gpu ? Strings{} : Strings{"--num_processes", "--num-processes"}, {}},
  };
  for (auto word = command.begin(); word != command.end() && !word->ends_with(".py"); ++word) {
    if (Path(*word).filename() == "srun") {
      Strings changed(command.begin(), word + 1);
      const auto program = one_task(word + 1, command.end(), changed);
      std::ranges::move(as_one_process({program, command.cend()}, has_gpu), std::back_inserter(changed));
      return changed;
    }
    const auto kind = std::ranges::find_if(
        kinds, [&](const Kind& each) { return std::ranges::count(each.names, Path(*word).filename().string()) > 0; });
    if (kind == kinds.end()) continue;
    const auto end = std::find_if(word + 1, command.end(), is_script);
    // With that flag accelerate refuses one process, and goes through torchrun.
    if (std::find(word, end, "--multi_gpu") != end) return command;
    Strings changed(command.begin(), word + 1);
    std::ranges::copy(kind->instead, std::back_inserter(changed));
    for (auto flag = word + 1; flag != end; ++flag) {
      const std::string name = flag->substr(0, flag->find('='));
      const bool counts = std::ranges::count(kind->counts, name) > 0;
      if (!counts || kind->instead.empty()) changed.push_back(counts ? name + "=1" : *flag);
      if (counts && name == *flag && flag + 1 != end) ++flag;
    }
    changed.insert(changed.end(), end, command.end());
    return changed;
  }
  return command;
}

}  // namespace gradparity::launch
