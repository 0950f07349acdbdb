"""The Kubernetes manifests, checked with no cluster: against the API's schema, and by running what they describe."""
import re

import pytest

from support.jobs import Processes, free_address

yaml = pytest.importorskip("yaml", reason="SKIPPED: this test needs python3-yaml")
models = pytest.importorskip("kubernetes.client.models", reason="SKIPPED: this test needs python3-kubernetes")

API_VERSIONS = {"ConfigMap": "v1", "Service": "v1", "PersistentVolumeClaim": "v1", "Job": "batch/v1"}


@pytest.fixture(scope="module")
def objects(root):
    documents = yaml.safe_load_all((root / "pmd-config/jobs/kubernetes.yaml").read_text())
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def build(value, kind):
    """Make the client's model of that type, which checks required fields; unknown fields and wrong types fail here."""
    if match := re.fullmatch(r"list\[(.*)\]", kind):
        assert isinstance(value, list)
        return [build(item, match[1]) for item in value]
    if match := re.fullmatch(r"dict\(str, (.*)\)", kind):
        return {name: build(item, match[1]) for name, item in value.items()}
    if kind in ("str", "int", "bool"):
        assert type(value).__name__ == kind, f"{value!r} is not a {kind}"
        return value
    model = getattr(models, kind)
    names = {wire: name for name, wire in model.attribute_map.items()}
    assert set(value) <= set(names), f"{kind} has no {set(value) - set(names)}"
    return model(**{names[wire]: build(item, model.openapi_types[names[wire]]) for wire, item in value.items()})


def test_every_object_fits_the_api(objects):
    for (kind, _), document in objects.items():
        assert document["apiVersion"] == API_VERSIONS[kind]
        build(document, f"V1{kind}")
    with pytest.raises(AssertionError, match="completion"):
        build({"template": {}, "completion": 2}, "V1JobSpec")


def test_the_mlx5_patches_fit_the_api_and_name_what_they_patch(objects, root):
    patches = list(yaml.safe_load_all((root / "pmd-config/jobs/kubernetes-mlx5.yaml").read_text()))
    assert [patch["kind"] for patch in patches] == ["ConfigMap", "Job", "Job"]
    for patch in patches:
        build(patch, f"V1{patch['kind']}")
        patched = objects[patch["kind"], patch["metadata"]["name"]]
        if patch["kind"] == "Job":
            assert len({job["spec"]["template"]["spec"]["containers"][0]["name"] for job in (patch, patched)}) == 1


def test_the_service_names_the_schedulers_pod(objects):
    pod = objects["Job", "tillite-scheduler"]["spec"]["template"]
    service = objects["Service", pod["spec"]["subdomain"]]["spec"]
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    assert objects["ConfigMap", "tillite"]["data"]["TILLITE_SCHEDULER"] == \
        f"tillite-scheduler-0.{pod['spec']['subdomain']}:{service['ports'][0]['port']}"


@pytest.mark.parametrize("name", ["tillite-scheduler", "tillite-server"])
def test_no_server_shares_a_host_with_that_pod(objects, name):
    affinity = objects["Job", name]["spec"]["template"]["spec"]["affinity"]
    rule, = affinity["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert rule["labelSelector"]["matchLabels"] == \
        objects["Job", "tillite-server"]["spec"]["template"]["metadata"]["labels"]


@pytest.mark.parametrize("replicas", ["1", "2"])
def test_the_pods_variables_make_a_job(objects, probe, tmp_path, replicas):
    here = {"TILLITE_SCHEDULER": free_address(), "TILLITE_SCHEDULER_LISTEN": "127.0.0.1", "TILLITE_PROFILE": "local",
            "TILLITE_CHECKPOINT_DIR": str(tmp_path), "TILLITE_REPLICAS": replicas}
    with Processes(failover_timeout="30s") as job:
        for name in "tillite-scheduler", "tillite-server", "tillite-worker":
            spec = objects["Job", name]["spec"]
            assert spec["parallelism"] == spec["completions"]
            container, = spec["template"]["spec"]["containers"]
            command = [probe] if name == "tillite-worker" else container["command"]
            for index in range(spec["completions"]):
                env = dict(objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"])
                for variable in container["env"]:
                    source = variable.get("valueFrom", {})
                    env[variable["name"]] = str(index) if "fieldRef" in source else variable.get("value", "a secret")
                job.start(*command, env={name: here.get(name, value) for name, value in env.items()})
        for pod in job.started:
            pod.succeed()
