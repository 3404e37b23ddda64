"""Two hosts made as network namespaces, which reach only each other, and a Slurm on them."""

import contextlib
import os
import subprocess
import time

ADDRESSES = ("10.77.0.1", "10.77.0.2")
LINK = "link0"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Hosts:
    def __init__(self):
        self.names = [f"gradparity-{os.getpid()}-{index}" for index in range(2)]

    def on(self, index):
        """What to put before a command. Each host has its own name, which is its address."""
        named = ["unshare", "--uts", "sh", "-c", f'hostname {ADDRESSES[index]} && exec "$@"', "sh"]
        return ["ip", "netns", "exec", self.names[index], *named]

    @contextlib.contextmanager
    def made(self):
        with contextlib.ExitStack() as undo:
            for name in self.names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
            ip("link", "add", LINK, "netns", self.names[0], "type", "veth", "peer", LINK, "netns", self.names[1])
            for name, address in zip(self.names, ADDRESSES, strict=True):
                ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
                for device in ("lo", LINK):
                    ip("-n", name, "link", "set", device, "up")
            yield self


@contextlib.contextmanager
def slurm(hosts, folder):
    """Yields the variables by which its commands find it."""
    nodes = [f"NodeName=n{i} NodeHostname={address} NodeAddr={address} CPUs=2" for i, address in enumerate(ADDRESSES)]
    settings = f"""ClusterName=test SlurmctldHost={ADDRESSES[0]}({ADDRESSES[0]}) SlurmUser=root
        AuthType=auth/none CredType=cred/none MpiDefault=none ProctrackType=proctrack/linuxproc TaskPlugin=task/none
        StateSaveLocation={folder} SlurmdSpoolDir={folder}/%n SlurmctldPidFile={folder}/pid
        SlurmdPidFile={folder}/%n.pid
        SlurmdParameters=config_overrides ReturnToService=2 SelectType=select/linear MailProg=/bin/true"""
    (folder / "slurm.conf").write_text(
        "\n".join([*settings.split(), *nodes, "PartitionName=all Nodes=ALL Default=YES"])
    )
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # or it looks for one, though nothing here uses it
    for node in ("n0", "n1"):
        (folder / node).mkdir()
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    daemons = [[*hosts.on(0), "slurmctld", "-D"], *([*hosts.on(i), "slurmd", "-D", "-N", f"n{i}"] for i in range(2))]
    with contextlib.ExitStack() as undo:
        log = undo.enter_context((folder / "log").open("w"))
        for command in daemons:
            daemon = undo.enter_context(subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log))
            undo.callback(daemon.terminate)
        for _ in range(100):
            ask = [*hosts.on(0), "sinfo", "-h", "-o", "%D %t"]
            if subprocess.run(ask, env=os.environ | variables, capture_output=True, text=True).stdout == "2 idle\n":
                break
            time.sleep(0.3)
        else:
            raise AssertionError((folder / "log").read_text())
        yield variables
