"""Secrets, cgroups, engine flags and the doctor's checks."""

import json

import pynvml
import pytest

from llmprof.errors import LlmprofError
from llmprof.manifest import Gpu, Host, Manifest
from llmprof.profiler import doctor
from llmprof.profiler.assemble import load_manifest
from llmprof.profiler.engine_settings import engine_settings
from llmprof.profiler.gpus import GpuSurvey, survey_gpus
from llmprof.profiler.hook.llmprof_hook import privacy, procfs
from llmprof.profiler.notes import costly_flags


@pytest.mark.parametrize(
    ("command", "safe"),
    [
        (["--api-key", "one", "two", "--port", "80"], ["--api-key", "***", "***", "--port", "80"]),
        (["--hf_token=abc"], ["--hf_token=***"]),
        (["env", "HF_TOKEN=abc", "vllm"], ["env", "HF_TOKEN=***", "vllm"]),
        (["sh", "-c", "vllm serve --api-key 'a b' m"], ["sh", "-c", "vllm serve --api-key '***' m"]),
        (['{"api_key": "abc", "n": 1}'], ['{"api_key": "***", "n": 1}']),
        (["https://me:abc@hub/model"], ["https://me:***@hub/model"]),
        (["-H", "Authorization: Bearer abc"], ["-H", "Authorization: Bearer ***"]),
        (["-H", "X-API-Key: abc"], ["-H", "X-API-Key: ***"]),
        (["-H", "Authorization: abc"], ["-H", "Authorization: ***"]),
        (["--header=authorization: Basic YWJj=="], ["--header=authorization: Basic ***"]),
        (["sh", "-c", "curl -H 'Cookie: a=1; b=2' url"], ["sh", "-c", "curl -H 'Cookie: ***' url"]),
        (["--apiKey", "abc", "--hubAccessToken=def"], ["--apiKey", "***", "--hubAccessToken=***"]),
        (["--api-keys", "abc", "--auth-tokens", "def"], ["--api-keys", "***", "--auth-tokens", "***"]),
        (["--tokens", "abc", "--passwords=def"], ["--tokens", "***", "--passwords=***"]),
        (["-token", "abc", "-tp", "2"], ["-token", "***", "-tp", "2"]),
        (["--api-key", "-abc", "-tp", "2"], ["--api-key", "***", "-tp", "2"]),
        (["port: 80\napi_key: abc\nkey: def"], ["port: 80\napi_key: ***\nkey: ***"]),
        (['{"apiKeys": ["abc", "def"], "n": 1}'], ['{"apiKeys": ["***", "***"], "n": 1}']),
        (["sh", "-c", 'run "{\\"token\\": \\"abc\\"}"'], ["sh", "-c", 'run "{\\"token\\": \\"***\\"}"']),
        (
            ["https://s3/m?X-Amz-Credential=abc&X-Amz-Expires=60&X-Amz-Signature=def"],
            ["https://s3/m?X-Amz-Credential=***&X-Amz-Expires=60&X-Amz-Signature=***"],
        ),
        (["--model=https://blob/m?sv=1&sig=a%2Fb"], ["--model=https://blob/m?sv=1&sig=***"]),
        (["env", "GITHUB_PAT=abc", "MYSQL_PWD=def"], ["env", "GITHUB_PAT=***", "MYSQL_PWD=***"]),
        (["env", "PWD=/home/me", "PATH=/bin", "--tokens", "64", "--max-num-batched-tokens", "2k"], None),
        (["--login", "from-the-environment"], ["--login", "***"]),
        (["python", "-c", "with markers.step('decode', tokens=count): run(count)"], None),
        (["--max-tokens", "8", "--tokenizer", "m", "--eos-token-id", "2"], None),
        (["python", "-c", "sorted(x, key=len)"], None),
        (["python", "-c", "x.sort(\n  key=len); max(x,key=len)"], None),
        (["serve.py", "tokens=abc", "key=def", "n=2"], ["serve.py", "tokens=***", "key=***", "n=2"]),
        (["sh", "-c", "serve -j $(nproc) tokens=abc"], ["sh", "-c", "serve -j $(nproc) tokens=***"]),
        (["--hub", "user=me,key=abc"], ["--hub", "user=me,key=***"]),
        (["serve.py", "tokens=64"], None),
    ],
)
def test_secrets_in_a_command_are_hidden(command, safe, monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "from-the-environment")
    assert privacy.safe_command(command) == (safe or command)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/container",
            {
                "pod/container/cpu.max": "max 100000",
                "pod/cpu.max": "150000 100000",
                "pod/cpu.stat": "throttled_usec 7",
            },
        ),
        (
            "4:memory:/x\n3:cpu,cpuacct:/not/visible/in/a/container",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "150000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/cpu.stat": "nr_throttled 1\nthrottled_time 7000",
            },
        ),
    ],
)
def test_the_tightest_cpu_quota_is_read_from_either_cgroup_version(tmp_path, membership, files):
    assert procfs.cpu_quota(str(tmp_path), membership) == (None, None)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert procfs.cpu_quota(str(tmp_path), membership) == (1.5, 7000)


@pytest.mark.parametrize(
    ("command", "process", "said"),
    [
        ("vllm serve m", {"settings": {"largest_graph": 256}, "largest_decode_batch": 300}, "reached 300"),
        ("vllm serve m", {"settings": {"largest_graph": 256}, "largest_decode_batch": 256}, None),
        ("sglang --cuda-graph-max-bs 8 --max-running-requests=64", {}, "may reach 64"),
        ("vllm serve m --enforce-eager", {}, "CUDA graphs are off"),
        ("sglang serve --disable-decode-cuda-graph", {}, "off (--disable-decode-cuda-graph)"),
        ("vllm serve m --gpu_memory_utilization=0.98", {}, "98% of each GPU"),
        ("vllm serve m --gpu-memory-utilization 0.9", {}, None),
    ],
)
def test_engine_flags_that_cost_time_are_pointed_out(command, process, said):
    hosts = [Host("h", gpus=[Gpu(0, "L4")])]
    run = Manifest(command=command.split(), hosts=hosts, engine_settings=engine_settings([process]))
    notes = list(costly_flags(run, [process]))
    assert [said in note for note in notes] == [True] * bool(said)


def test_a_damaged_manifest_is_named(tmp_path):
    assert load_manifest(tmp_path) is None
    (tmp_path / "manifest.json").write_text('{"workers": 3}')
    with pytest.raises(LlmprofError, match=r"manifest\.json"):
        load_manifest(tmp_path)


def test_doctor_with_no_gpu_names_what_still_works(cli, nsys):
    if survey_gpus().gpus:
        pytest.skip("this machine has a GPU")
    checks = {
        check["name"]: check for check in json.loads(cli("doctor", "--json", "--nsys", nsys).stdout)["checks"]
    }
    assert "No NVIDIA GPU" in checks["GPU"]["detail"] and "analyze" in checks["GPU"]["remedy"]
    assert checks["nsys"]["status"] == "ok"
    assert all(check["remedy"] for check in checks.values() if check["status"] != "ok")
    assert "No NVIDIA GPU" in cli("doctor").stdout


@pytest.mark.parametrize(("link", "peers", "status"), [("NV18", True, "ok"), ("SYS", False, "warning")])
def test_doctor_reads_links_and_peer_access(link, peers, status):
    gpus = [Gpu(index, "NVIDIA H100", 80 << 30, peers=[1 - index] * peers) for index in range(2)]
    topology = (
        f"\tGPU0\tGPU1\tNIC0\tCPU Affinity\nGPU0\t X \t{link}\tPXB\t0-47\nGPU1\t{link}\t X \tSYS\t0-47\n"
    )
    checks = {check.name: check for check in doctor.examine(GpuSurvey(gpus, "550.54", topology))}
    assert (checks["topology"].status, checks["peer access"].status) == (status, status)
    assert "550.54" in checks["GPU"].detail


def test_a_gpu_that_nvml_may_not_open_does_not_hide_the_others(monkeypatch):
    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name in dir(pynvml):
        if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")):
            monkeypatch.setattr(pynvml, name, unsupported)
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetP2PStatus": lambda *_: pynvml.NVML_P2P_STATUS_OK,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    survey = survey_gpus()
    assert [(gpu.index, gpu.peers) for gpu in survey.gpus] == [(0, [2]), (2, [0])]
    assert any("GPU 1 (Insufficient Permissions)" in check.detail for check in doctor.examine(survey))


def test_doctor_sets_threads_against_the_quota():
    assert doctor.check_cpus(96, 8.0, None, ranks=2).remedy.startswith("Set OMP_NUM_THREADS=4")
    assert doctor.check_cpus(96, 8.0, "4", ranks=2).status == "ok"
    assert doctor.check_cpus(96, 4.0, "1", ranks=4).remedy == "Allow at least 6 CPUs."
