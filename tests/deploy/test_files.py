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
    assert command[0] in commands("docs/guides/deploy.md")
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


def test_the_image_has_the_autoscalers_programs_and_finds_gkes_driver():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert {"openssh-client", "rsync"} <= set(re.search(r"apt-get install (.*)", dockerfile)[1].split())
    assert "/usr/local/nvidia/lib64" in re.search(r"(?m)^ENV LD_LIBRARY_PATH=(\S+)", dockerfile)[1].split(":")


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_the_workers_get_the_service_account_that_ray_makes_for_the_head(kind):
    import ray

    # Importing this module would need Google's client libraries.
    source = (Path(ray.__file__).parent / "autoscaler/_private/gcp/config.py").read_text()
    names = {}
    for line in re.findall(
        r"(?m)^(?:VERSION|RAY|DEFAULT_SERVICE_ACCOUNT_ID|\w+_EMAIL_TEMPLATE) = .*", source
    ):
        exec(line, names)
    config = load(f"cluster-{kind}.yaml")
    email = names["SERVICE_ACCOUNT_EMAIL_TEMPLATE"].format(
        account_id=names["DEFAULT_SERVICE_ACCOUNT_ID"], project_id=config["provider"]["project_id"]
    )
    accounts = config["available_node_types"][kind]["node_config"]["serviceAccounts"]
    assert accounts == [{"email": email, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}]


def test_the_launchers_container_can_read_the_key_and_the_token_that_ray_gives_it():
    """Ray reads the image's HOME to place the token, and would need `sudo` for a key that its user can't read."""
    from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
    from ray.autoscaler._private.docker import docker_start_cmds

    dockerfile, docker = (DEPLOY / "Dockerfile").read_text(), load("cluster-gpu.yaml")["docker"]
    home = re.search(r"(?m)^ENV HOME=(\S+)", dockerfile)[1]
    mounts = {AUTH_TOKEN_REMOTE_PATH: "token"}
    command = docker_start_cmds("ubuntu", "image", mounts, "name", docker["run_options"], "a", home, "docker")
    assert f":{home}/.ray/auth_token " in command
    assert "--user=root" in shlex.split(command)
    assert f"COPY deploy/train.py {home}/train.py" in dockerfile


def test_the_ray_job_has_kuberay_make_the_token_that_rays_head_needs():
    assert load("rayjob.yaml")["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def test_the_tpu_cluster_pins_what_the_docs_name_and_never_installs_plain_tensorflow():
    config = load("cluster-tpu.yaml")
    pins = re.findall(r"(?:tensorflow-tpu|libtpu)==[\d.]+", " ".join(config["worker_setup_commands"]))
    assert len(pins) == 2
    assert all(f"`{pin}`" in (ROOT / "docs/guides/deploy.md").read_text() for pin in pins)

    (install,) = [step for step in config["setup_commands"] if "tf_capture" in step]
    excluded = ROOT / config["file_mounts"][re.search(r"--excludes (\S+)", install)[1]]
    assert "tensorflow" in excluded.read_text().splitlines()
    assert not any("uninstall" in step for step in config["worker_setup_commands"])
