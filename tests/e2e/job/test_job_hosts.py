"""Jobs across hosts, which network namespaces stand in for, under the launchers that clusters have."""
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from replicated import SETTINGS, await_backups

from support.jobs import Processes, environment, run_job, wait_until
from support.netns import Network

FOR_EVER = ["--steps", "1000000000"]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"SKIPPED: this test needs {program}")


@pytest.fixture
def network():
    with Network(hosts=2) as made:
        yield made


@pytest.fixture
def on(network, tmp_path):
    """A script that runs `NAME COMMAND` as ssh would, on hosts n0 and n1, which have Debian's kind of /etc/hosts."""
    cases = ""
    for index, host in enumerate(network.hosts):
        (tmp_path / f"hosts-n{index}").write_text(
            f"127.0.0.1 localhost\n127.0.1.1 n{index}\n{network.hosts[1 - index].address} n{1 - index}\n")
        cases += f"n{index}) namespace={host.name};; "
    script = tmp_path / "on"
    script.write_text(f"""#!/bin/sh
        name=$1; shift
        case $name in {cases}esac
        exec ip netns exec $namespace unshare --uts sh -c \\
            "hostname $name; mount --bind {tmp_path}/hosts-$name /etc/hosts; $*"
        """)
    script.chmod(0o755)
    return script


def test_nodes_on_two_hosts_find_their_interface_and_a_lost_host_is_named(probe, network):
    first, second = network.hosts
    with Processes(scheduler=f"{first.address}:7470", workers=1, servers=1, heartbeat_timeout="1s") as job:
        server = job.start("tillite-server", host=first)
        worker = job.start(probe, *FOR_EVER, host=second)
        worker.await_output("starts")
        assert f"using eth0 ({first.address})" in server.output and f"using eth0 ({second.address})" in worker.output
        network.unplug(second)
        assert server.finish() == 1 and re.search("worker 0 .* unreachable", server.output), server.output
        assert worker.finish() == 1 and re.search("server 0 .* unreachable", worker.output), worker.output


@pytest.mark.parametrize("prefix, length", [("198.51.100.", 24), ("2001:db8::", 64)])
@pytest.mark.parametrize("settings", [{}, {"interface": "eth0"}, {"profile": "kernel"}], ids=str)
def test_of_an_interfaces_addresses_the_one_that_carries_the_control_traffic_is_used(probe, network, prefix, length,
                                                                                     settings):
    for number, host in enumerate(network.hosts, 1):
        host.ip("address", "add", f"{prefix}{number}/{length}", "dev", "eth0", *["nodad"] * (length == 64))
    scheduler = f"[{prefix}1]:7470" if length == 64 else f"{prefix}1:7470"
    with Processes(scheduler=scheduler, workers=1, servers=1, **settings) as job:
        nodes = [job.start(program, host=host) for program, host in zip(["tillite-server", probe], network.hosts)]
        for number, node in enumerate(nodes, 1):
            assert f"{settings.get('profile', 'udp')} profile on eth0: address {prefix}{number}/{length}," \
                in node.succeed()


@pytest.mark.parametrize("profile", ["udp", "kernel"])
def test_the_wrong_of_two_interfaces_gives_an_error_with_both_addresses(probe, network, profile):
    first, second = network.hosts
    second.run("ip", "-batch", "-", input="link add eth1 up type veth peer eth2\nlink set eth2 up\n"
                                          "address add 198.51.100.2/24 dev eth1")
    with Processes(scheduler=f"{first.address}:7470", workers=1, servers=1, join_timeout="3s",
                   heartbeat_timeout="3s", profile=profile) as job:
        server = job.start("tillite-server", host=first)
        worker = job.start(probe, host=second, interface="eth1")
        assert worker.finish() == 1 and server.finish() == 1
        error = worker.output.splitlines()[-1]
        assert first.address in error and "198.51.100.2" in error, worker.output


class Training:
    """The DDP example, whose weights must equal those that Gloo alone gives."""

    def __init__(self, root, build, folder):
        self.folder = folder
        self.script = [root / "apps/examples/ddp.py", "--steps", 5, "--loaders", 0]
        self.env = {"PYTHONPATH": str(build / "ps/python"), "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        self.saved = folder / "weights"
        run_job([sys.executable, *self.script, "--gloo", "--save", folder / "reference"], 2, 0,
                env=self.env | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=120)

    @property
    def arguments(self):
        return " ".join(map(str, [*self.script, "--save", self.saved]))

    def check(self):
        import torch
        torch.testing.assert_close(torch.load(self.saved), torch.load(self.folder / "reference"))
        self.saved.unlink()


@pytest.fixture(scope="module")
def training(root, build, tmp_path_factory):
    pytest.importorskip("torch", reason="SKIPPED: this test needs python3-torch")
    return Training(root, build, tmp_path_factory.mktemp("training"))


def test_torchrun_across_two_hosts(on, training):
    need("torchrun")
    with Processes() as job:
        for node in 1, 0:
            # Debian's torchrun 1.13 cannot read its own default for these two under Python 3.11.
            job.start(on, f"n{node}", f"exec torchrun --nnodes 2 --node_rank {node} --master_addr n0 "
                      f"--redirects 1 --tee 1 --log_dir {training.folder} --monitor_interval 0.1 {training.arguments}",
                      env=training.env)
        assert all("using eth0" in agent.succeed(120) for agent in job.started)
    training.check()


def test_mpirun_across_two_hosts_with_a_dedicated_server(on, training, tmp_path):
    need("mpirun")
    env = training.env | {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "TMPDIR": str(tmp_path)}
    passed = " ".join(f"-x {name}" for name in [*env, "TILLITE_SERVERS", "TILLITE_SCHEDULER"])
    with Processes(servers=1, scheduler="n1:7470") as job:
        launcher = job.start(on, "n0", f"exec mpirun --allow-run-as-root --bind-to none --mca plm_rsh_agent {on} "
                             f"--host n0,n1 {passed} {sys.executable} {training.arguments}", env=env)
        server = job.start(on, "n1", "exec tillite-server")
        assert launcher.succeed(120).count("using eth0") == 2
        server.succeed()
    training.check()


def test_mpirun_on_one_host_needs_no_settings(probe):
    need("mpirun")
    with Network(hosts=1) as network, Processes() as job:
        output = job.start("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 3, probe,
                           host=network.hosts[0]).succeed()
    assert output.count("of 3, with 0 servers") == 3


SLURM_CONFIGURATION = """
ClusterName=test
SlurmctldHost=n0(192.0.2.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=n0 NodeAddr=192.0.2.1 CPUs=2
NodeName=n1 NodeAddr=192.0.2.2 CPUs=2
PartitionName=all Nodes=n0,n1 Default=YES State=UP
"""


@pytest.fixture
def slurm(on, network, tmp_path):
    """Runs a command on n0, in a private cluster of the two hosts."""
    need("slurmctld", "slurmd", "sbatch")
    (tmp_path / "slurm.conf").write_text(SLURM_CONFIGURATION.format(folder=tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    with Processes() as cluster:
        def start(command, node="n0", env=None):
            return cluster.start(on, node, f"cd {tmp_path}; exec {command}",
                                 env={"SLURM_CONF": str(tmp_path / "slurm.conf")} | (env or {}))
        start("slurmctld -D")
        start("slurmd -D", "n0")
        start("slurmd -D", "n1")
        wait_until(lambda: start("sinfo -h -o '%D %t'").succeed().strip() == "2 idle",
                   lambda: "".join(process.output for process in cluster.started[:3]))
        yield start
        for host in network.hosts:
            for pid in subprocess.check_output(["ip", "netns", "pids", host.name]).split():
                subprocess.run(["kill", "-KILL", pid], check=False)


@pytest.mark.slow
def test_slurm_starts_a_lost_server_and_scheduler_again(slurm, network, ledger, root, tmp_path):
    env = environment(**SETTINGS, checkpoint_dir=ledger.checkpoints, checkpoint_every="1h") | {"SERVERS": "2"}
    command = shlex.join(map(str, ledger.command))
    batch = slurm(f"sbatch --wait -o job.log {root}/pmd-config/jobs/slurm.sbatch {command}", env=env)

    def pids_of(*words):
        everyone = [int(pid) for host in network.hosts for pid in host.run("ip", "netns", "pids", host.name).split()]
        matching = subprocess.run(["pgrep", "-xf", " ".join(words)], text=True, stdout=subprocess.PIPE).stdout.split()
        return sorted(set(everyone) & set(map(int, matching)))

    ledger.await_progress(batch)
    for command, count in ("tillite-server", 2), ("tillite-server --scheduler-only", 1):
        victim = pids_of(command)[0]
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: len(set(pids_of(command)) - {victim}) == count, (tmp_path / "job.log").read_text)
        await_backups(pids_of("tillite-server"), 4, batch)
        ledger.await_progress(batch)
    for worker in pids_of(f"{ledger.program} .*"):
        os.kill(worker, signal.SIGTERM)
    assert batch.finish(120) == 0, (tmp_path / "job.log").read_text()
    ledger.audit()


@pytest.mark.slow
def test_slurm(slurm, training, probe, root, tmp_path):
    assert slurm(f"srun -N2 -n3 {probe}").succeed(60).count("of 3, with 0 servers") == 3

    script = f"--parsable -o %j.log {root}/pmd-config/jobs/slurm.sbatch"
    env = training.env | {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "SERVERS": "2"}
    batch = slurm(f"sbatch --wait {script} {sys.executable} {training.arguments}", env=env)
    assert batch.finish(120) == 0, (tmp_path / f"{batch.output.strip()}.log").read_text()
    training.check()

    env = {"TILLITE_CHECKPOINT_DIR": str(tmp_path / "saved")}
    number = slurm(f"sbatch {script} {probe} --steps 1000000000", env=env).succeed().strip()
    log = tmp_path / f"{number}.log"
    wait_until(lambda: os.path.exists(log) and log.read_text().count("starts at") == 2, "the job to start", 60)
    slurm(f"scancel --batch --signal USR1 {number}").succeed()
    step = wait_until(lambda: re.search(r"wrote checkpoint 1, at step (\d+)", log.read_text()), log.read_text)[1]
    wait_until(lambda: not slurm("squeue -h").succeed(), "the job to end", 60)
    number = slurm(f"sbatch --wait {script} {probe}", env=env).succeed(60).strip()
    assert f"starts at step {step}" in (tmp_path / f"{number}.log").read_text()
