"""Programs written to ps-lite's interface, under `tillite run --ps-lite` and under a plain shell script."""
import os
import pathlib
import re
import signal
import subprocess
import time

import pytest

from support.jobs import Process, free_port, run_job

LAUNCH = pathlib.Path(__file__).with_name("launch.sh")
PATTERNS = [
    "default_handle", "variable_lengths", "zero_copy", "callbacks_and_threads", "custom_slicer", "priorities",
    "held_requests", "commands_to_everyone", "commands_without_a_handler", "start_twice", "finalize_without_a_barrier",
    "finalize_with_open_requests", "mxnet", "byteps", "without_customer_ids", "one_customer_that_is_not_0",
    "the_scheduler_pushes_and_pulls", "the_scheduler_sends_lengths",
]
WORKER = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1", "DMLC_NUM_SERVER": "1", "DMLC_PS_ROOT_URI": "127.0.0.1"}
SHAPES = [(workers, servers) for workers in (1, 2, 3) for servers in (1, 2, 3)]


@pytest.fixture
def program(build):
    return build / "tests/e2e/ps_lite/ps-lite-scenarios"


def launch(program, scenario, workers, servers, **variables):
    return Process([LAUNCH, servers, workers, program, scenario],
                   env=os.environ | {"DMLC_PS_ROOT_PORT": str(free_port())} | variables)


def by_script(program, scenario, workers, servers, **variables):
    with launch(program, scenario, workers, servers, **variables) as job:
        return job.succeed(60)


def by_tillite_run(program, scenario, workers, servers):
    return run_job([program, scenario], workers, servers, flags=["--ps-lite"]).output


def alone(program, scenario, **variables):
    return subprocess.run([program, scenario], env=os.environ | variables, capture_output=True, text=True, timeout=60)


def every_combination():
    """Each pattern runs once under each launcher, in a different shape each time. The other shapes are slow tests."""
    for index, pattern in enumerate(PATTERNS):
        for offset, launcher in enumerate((by_tillite_run, by_script)):
            for shape in SHAPES:
                quick = shape == SHAPES[(index + 4 * offset + 1) % len(SHAPES)]
                yield pytest.param(pattern, launcher, *shape, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize("pattern, launcher, workers, servers", list(every_combination()))
def test_pattern(program, pattern, launcher, workers, servers):
    assert launcher(program, pattern, workers, servers).count(" passed") == workers + servers + 1


@pytest.mark.parametrize("scenario", ["arrays", "macros"])
def test_what_needs_no_job(program, scenario):
    result = alone(program, scenario)
    assert result.stdout == "alone passed\n", result.stderr


def test_ranks_are_dense_in_each_role(program):
    nodes = sorted(re.findall(r"^(\w+ \d)$", by_script(program, "topology", 2, 3), re.MULTILINE))
    assert nodes == ["scheduler 0", "server 0", "server 1", "server 2", "worker 0", "worker 1"]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("scenario", ["two_customers", "two_customers_that_are_not_0"])
def test_each_start_call_counts_as_a_worker(program, scenario, processes):
    output = by_script(program, scenario, processes, 2, DMLC_NUM_WORKER=str(2 * processes))
    assert output.count("worker passed") == processes


@pytest.mark.parametrize("variables", [{"JOINT": "1"}, {"DMLC_GROUP_SIZE": "2"},
                                       {"JOINT": "1", "DMLC_GROUP_SIZE": "2"}])
def test_joint_nodes_and_instance_groups(program, variables):
    assert by_script(program, "byteps", 2, 2, **variables).count(" passed") == (3 if "JOINT" in variables else 5)


def test_a_push_waits_six_seconds_for_its_server_object(program):
    assert "worker passed" in by_script(program, "late_server", 1, 1)


@pytest.mark.parametrize("van, rdma", [("zmq", "zmq"), ("p3", "0"), ("ibverbs", "ibverbs"), ("zmq", "1"),
                                       ("p3", "fabric"), ("ibverbs", "ucx"), ("zmq", "multivan")])
def test_every_transport_name_runs(program, van, rdma):
    output = by_script(program, "byteps", 1, 1, DMLC_PS_VAN_TYPE=van, DMLC_ENABLE_RDMA=rdma, DMLC_LOCAL="1",
                       PS_RESEND="1", PS_DROP_MSG="10", PS_HEARTBEAT_INTERVAL="1", PS_VERBOSE="1")
    assert "worker passed" in output


def test_a_dead_server_ends_every_node_with_its_name(program):
    with launch(program, "a_server_dies", 2, 1) as job:
        job.finish(30)
    assert sorted(re.findall(r"^status (\d+)$", job.output, re.MULTILINE)) == ["1", "1", "1", "9"], job.output
    assert len(re.findall(r"^\[\d\d:\d\d:\d\d\] .*server 0", job.output, re.MULTILINE)) == 3, job.output


@pytest.mark.parametrize("variables, cause", [({"HASTY": "1"}, "before it left the job"),
                                              ({"TILLITE_TIMEOUT": "2s"}, "within the `timeout` setting")])
def test_the_scheduler_does_not_wait_for_ever_for_a_reply(program, variables, cause):
    with launch(program, "the_scheduler_is_not_answered", 1, 1, **variables) as job:
        assert job.finish(30) != 0
    assert f"server 0 did not answer request 0 {cause}" in job.output, job.output


def test_time_spent_suspended_does_not_count_against_the_schedulers_request(program, tmp_path):
    with launch(program, "the_scheduler_is_answered_late", 1, 1, TILLITE_TIMEOUT="3s",
                ANSWER_FILE=str(tmp_path / "answer")) as job:
        job.await_output("holding")
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(3.2)
        os.killpg(job.pid, signal.SIGCONT)
        time.sleep(0.3)
        (tmp_path / "answer").touch()
        assert job.succeed().count(" passed") == 3


@pytest.mark.parametrize("variables", [{}, {"PS_HEARTBEAT_TIMEOUT": "5", "TILLITE_JOIN_TIMEOUT": "3s"}],
                         ids=["fixed", "elastic"])
def test_a_missing_finalize_is_named_in_the_words_of_ps_lite(program, variables):
    with launch(program, "a_worker_forgets_to_finalize", 2, 1, **variables) as job:
        job.await_output("worker 0 .* exited with status 0 without")
        if variables:
            assert job.succeed().count(" passed") == 4
        else:
            assert job.finish(30) != 0 and "without calling ps::Finalize()" in job.output
    assert "til_ps" not in job.output, job.output


def test_a_wrong_number_of_servers_is_named_by_its_variable(program):
    variables = WORKER | {"DMLC_PS_ROOT_PORT": str(free_port())}
    with Process([program, "topology"], env=os.environ | variables | {"DMLC_ROLE": "scheduler"}):
        result = alone(program, "topology", **variables | {"DMLC_NUM_SERVER": "2"})
    assert result.returncode == 1 and "the same DMLC_NUM_SERVER" in result.stderr, result.stderr


def test_a_newcomer_takes_over_from_a_dead_worker(program):
    variables = {"DMLC_PS_ROOT_PORT": str(free_port()), "PS_HEARTBEAT_TIMEOUT": "5"}
    with launch(program, "recovery", 2, 1, **variables) as job:
        job.await_output("missed")
        assert alone(program, "recovery", **WORKER | variables | {"DMLC_NUM_WORKER": "2"}).stdout == "worker passed\n"
        assert job.succeed().count(" passed") == 3


@pytest.mark.parametrize("restarts, survivors", [(0, 3), (1, 4)])
def test_the_heartbeat_variable_makes_tillite_run_spare_the_others(program, restarts, survivors):
    job = run_job([program, "a_worker_crashes"], 2, 1, flags=["--ps-lite", "--restarts", restarts],
                  env={"PS_HEARTBEAT_TIMEOUT": "5"})
    assert job.output.count(" passed") == survivors, job.output


def test_a_lost_process_is_excused_from_a_barrier_for_all_its_customers(program):
    with launch(program, "a_worker_crashes", 2, 1, DMLC_NUM_WORKER="4", CUSTOMERS="2", PS_HEARTBEAT_TIMEOUT="5",
                TILLITE_JOIN_TIMEOUT="3s") as job:
        job.finish(30)
    assert job.output.count(" passed") == 3, job.output


@pytest.mark.parametrize("name, value, complaint", [
    ("DMLC_ROLE", "", "DMLC_ROLE is not set"),
    ("DMLC_ROLE", "Worker", 'is "Worker", but must be worker, server'),
    ("DMLC_NUM_SERVER", "two", 'DMLC_NUM_SERVER is "two"'),
    ("DMLC_PS_ROOT_URI", "", "DMLC_PS_ROOT_URI is not set"),
    ("DMLC_PS_ROOT_PORT", "70000", "from 1 to 65535"),
])
def test_a_bad_variable_is_named(program, name, value, complaint):
    result = alone(program, "topology", **WORKER | {"DMLC_PS_ROOT_PORT": str(free_port()), name: value})
    assert result.returncode == 1 and complaint in result.stderr


def test_short_keys_and_another_copy_of_the_logging_macros(root):
    source = """
        #include <iostream>
        #include <stdexcept>
        #define DMLC_LOGGING_H_
        #define LOG(severity) std::cerr
        #define LOG_IF(severity, condition) if (condition) std::cerr
        #define CHECK(condition) if (!(condition)) std::cerr
        #define CHECK_EQ(a, b) CHECK((a) == (b))
        #define CHECK_NOTNULL(pointer) (pointer)
        #include "ps/ps.h"
        static_assert(sizeof(ps::Key) == 4, "USE_KEY32");
        template class ps::KVWorker<double>;
        template class ps::KVServer<double>;
    """
    subprocess.run(["c++", "-std=c++17", "-DUSE_KEY32=1", "-fsyntax-only", f"-I{root}/ps/include",
                    f"-I{root}/stack/include", "-xc++", "-"], input=source, text=True, check=True)
