import os
import re
import runpy
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml
from shell import ROOT, commands

DEPLOY = ROOT / "deploy"


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def job_flags(command):
    _python, script, *arguments = shlex.split(command)
    assert script.endswith("/train.py")
    return runpy.run_path(str(DEPLOY / "train.py"))["parser"]().parse_args(arguments)


def strict(schema):
    """Kubernetes drops or refuses a field that a CRD doesn't name, while JSON Schema lets it pass."""
    if isinstance(schema, dict):
        if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
            schema.setdefault("additionalProperties", False)
        for part in (*schema.get("properties", {}).values(), schema.get("items")):
            strict(part)
    return schema


def test_the_ray_job_fits_the_kuberay_crd():
    crd = os.environ.get("CAPTURE_TEST_RAYJOB_CRD")
    if not crd:
        pytest.skip("set CAPTURE_TEST_RAYJOB_CRD to the path of KubeRay's ray.io_rayjobs.yaml")
    definition, job = yaml.load(Path(crd).read_text(), yaml.CSafeLoader)["spec"], load("rayjob.yaml")
    versions = {f"{definition['group']}/{version['name']}": version for version in definition["versions"]}
    schema = strict(versions[job["apiVersion"]]["schema"]["openAPIV3Schema"])

    assert job["kind"] == definition["names"]["kind"]
    jsonschema.Draft4Validator(schema).validate(job)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["imag"] = "x"
    with pytest.raises(jsonschema.ValidationError, match="imag"):
        jsonschema.Draft4Validator(schema).validate(job)


def test_the_ray_job_asks_for_the_gpus_that_its_cluster_has():
    spec = load("rayjob.yaml")["spec"]
    flags, (group,) = job_flags(spec["entrypoint"]), spec["rayClusterSpec"]["workerGroupSpecs"]
    assert flags.workers == group["replicas"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert flags.gpus_per_worker == limits["nvidia.com/gpu"]


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_a_cluster_file_fits_rays_schema_and_the_command_in_its_header_and_the_docs(kind):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load(f"cluster-{kind}.yaml"))
    validate_config(config)

    command = re.search(r"ray exec \S+ '(.*)'", (DEPLOY / f"cluster-{kind}.yaml").read_text())
    assert command[0] in commands("docs/deploy.md")
    flags, nodes = job_flags(command[1]), config["available_node_types"][kind]
    assert flags.workers == nodes["min_workers"]
    assert flags.gpus_per_worker + flags.tpu_chips == nodes["resources"][kind.upper()]
    assert not any("ray-wheels" in step for step in config["worker_setup_commands"])


def test_the_image_copies_files_that_exist_and_has_the_clusters_ray():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    copies = [line.split()[1:] for line in dockerfile.splitlines() if line.startswith("COPY ")]
    assert [source for *sources, _ in copies for source in sources if not (ROOT / source).exists()] == []
    spec = load("rayjob.yaml")["spec"]
    assert ["deploy/train.py", spec["entrypoint"].split()[1]] in copies
    assert f"ARG RAY_VERSION={spec['rayClusterSpec']['rayVersion']}\n" in dockerfile
