"""The C interface in real jobs. Each scenario checks its own results; see scenarios.h."""
import pytest
from support.jobs import Processes, free_address, run_job
from support.netns import Network


@pytest.fixture
def scenario(build):
    def run(name, workers, servers, *flags, timeout=90):
        job = run_job([build / "tests/e2e/ps/scenarios", name], workers, servers, flags, timeout=timeout)
        assert job.output.count("scenario passed") == workers, job.output
        return job.output
    return run


@pytest.mark.parametrize("workers, servers, lcores", [(1, 1, 1), (3, 0, 1), (8, 3, 2)])
def test_push_pull_gives_exact_sums(scenario, workers, servers, lcores):
    scenario("exact-sums", workers, servers, "--lcores", lcores)


@pytest.mark.parametrize("servers", [0, 2])
def test_requests_of_1_100_and_100000_keys(scenario, servers):
    scenario("key-counts", 2, servers)


@pytest.mark.parametrize("workers, servers, lcores", [(2, 1, 2), (3, 0, 1)])
def test_rows_are_deleted_counted_and_listed_and_tables_dropped_while_in_use(scenario, workers, servers, lcores):
    scenario("row-life", workers, servers, "--lcores", lcores)
    scenario("dropped-tables", workers, servers, "--lcores", lcores)


def test_requests_of_1_100_and_100000_keys_on_the_kernel_profile(build):
    with Network(hosts=2) as network:
        a, b = network.hosts
        with Processes(scheduler=f"{a.address}:7470", workers=1, servers=1, profile="kernel",
                       interface=a.interface) as job:
            server = job.start("tillite-server", host=a)
            assert "scenario passed" in job.start(build / "tests/e2e/ps/scenarios", "key-counts", host=b).succeed(90)
            server.succeed()


@pytest.mark.parametrize("workers, servers", [(1, 0), (2, 0), (3, 0), (3, 2)])
def test_collectives_and_named_tensors(scenario, workers, servers):
    scenario("collectives", workers, servers)


@pytest.mark.parametrize("servers", [0, 1])
@pytest.mark.parametrize("name", ["threads", "callbacks", "overlap"])
def test_whichever_thread_is_free_drives_the_loop(scenario, name, servers):
    scenario(name, 2, servers)


def test_the_library_thread_also_takes_over_on_dedicated_cores(scenario):
    scenario("overlap", 1, 1, "--idle", "spin")


def test_bad_arguments_are_named_and_harm_nothing(scenario):
    scenario("bad-arguments", 1, 1)


def test_workers_with_10_and_11_steps_do_not_hang(scenario):
    scenario("uneven-steps", 2, 1)


def test_an_async_worker_may_finish_while_another_goes_on(scenario):
    scenario("early-finisher", 2, 1)


def test_a_forked_child_gets_errors_and_leaves_the_parent_alone(scenario):
    scenario("forked-child", 2, 1)


def test_a_process_can_join_one_job_after_another(scenario):
    scenario("reopen", 2, 0)


def test_closing_from_any_kind_of_callback_is_refused(build):
    with Processes(scheduler=free_address(), workers=1, servers=1) as job:
        assert "scenario passed" in job.start(build / "tests/e2e/ps/scenarios", "close-from-callbacks").succeed()


def test_a_slow_round_says_whom_it_waits_for(scenario):
    output = scenario("deadline", 2, 1, "--slow-warning", "100ms")
    assert output.count('warning: round 1 of table "t" waits for worker 1') == 1


def test_an_interrupted_request_that_holds_a_buffer_ends_the_job(build):
    job = run_job([build / "tests/e2e/ps/scenarios", "interruption"], 2, 0, check=False)
    assert job.output.count("scenario passed") == 2, job.output


@pytest.mark.parametrize("lcores", [1, 2])
def test_handlers_of_both_kinds(build, lcores):
    with Processes(scheduler=free_address(), workers=2, servers=2, lcores=lcores) as job:
        nodes = [job.start(build / "tests/e2e/ps/scenarios", "handlers", rank=rank) for rank in range(2)]
        assert all("scenario passed" in node.succeed() for node in nodes)


@pytest.mark.slow
def test_a_tensor_beyond_4_gib(scenario):
    scenario("beyond-4-gib", 1, 1, timeout=300)
