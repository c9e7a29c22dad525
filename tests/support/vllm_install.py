"""Installs vLLM for an AVX2 CPU into `.tools/vllm`, from its published wheel and sdist.

The wheel has no kernels for such a CPU, so a minimal set is compiled from the sdist. The HTTP
server, the scheduler, KV events and the NIXL connector stay as published. Each stage leaves a mark,
so an interrupted install goes on where it stopped.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

VERSION = "0.35.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = Path(__file__).parents[2] / ".tools" / "vllm"
PYTHON = HOME / "bin" / "python"
SITE = Path(sysconfig.get_path("purelib", "venv", {"base": HOME, "platbase": HOME}))
SOURCE = HOME / "source"

# These would pull in CUDA libraries.
WITHOUT_DEPENDENCIES = [
    f"vllm=={VERSION}",
    "xgrammar==0.2.9",
    "compressed-tensors==0.20.1",
    "nixl==1.5.1",
    "nixl-cu12==1.5.1",
    "mooncake-transfer-engine-non-cuda==0.3.13.post1",
]
KERNELS = """torch_bindings cpu_attn topk_topp_sampler block_table input_batch utils cpu_isa
    spec_decode_utils sampling_kernels activation layernorm pos_encoding fp8_quant mamba_cpu
    mla_decode dynamic_4bit_int_moe_cpu cpu_fused_moe sgl-kernels/fla"""


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def uv_install(*arguments):
    run(Path(sys.executable).with_name("uv"), "pip", "install", "-q", "-p", PYTHON, *arguments)


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.MULTILINE)
    if not count:
        raise SystemExit(f"{path} no longer has {pattern!r}; remove {HOME} and try again")
    # uv hard-links installed files to its cache, which must keep the published text.
    path.unlink()
    path.write_text(text)


def install_torch():
    run(sys.executable, "-m", "venv", HOME)
    run(PYTHON, "-m", "pip", "install", "-q", "--no-compile", "torch==2.13.0")


def fetch_source():
    scratch = HOME / "scratch"
    scratch.mkdir(exist_ok=True)
    # pip unpacks the sdist and then fails to read its metadata; --no-clean keeps the tree.
    flags = ["--no-deps", "--no-binary", "vllm", "--no-build-isolation", "--no-clean"]
    download = subprocess.run(
        [PYTHON, "-m", "pip", "download", "-q", *flags, "-d", scratch, f"vllm=={VERSION}"],
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    tree = next(scratch.glob("pip-download-*/vllm_*"), None)
    if tree is None:
        raise SystemExit(f"could not download vLLM's source:\n{download.stderr}")
    shutil.rmtree(SOURCE, ignore_errors=True)
    tree.rename(SOURCE)
    shutil.rmtree(scratch)


def install_packages():
    lines = (SOURCE / "requirements" / "common.txt").read_text().splitlines()
    wanted = SOURCE / "wanted.txt"
    skipped = ("xgrammar", "compressed-tensors")
    wanted.write_text("\n".join(line for line in lines if not line.startswith(skipped)))
    uv_install("-r", wanted, "numba==0.65.0", "apache-tvm-ffi", "loguru")
    uv_install("--no-deps", *WITHOUT_DEPENDENCIES)


def adapt_to_cpu():
    """Selects the runner that needs no Triton, and lets Mooncake start without a GPU."""
    platform = SITE / "vllm" / "platforms" / "cpu.py"
    architecture = r"cls\.get_cpu_architecture\(\)"
    edit(platform, rf"if {architecture} == CpuArchEnum\.X86 and not HAS_TRITON:", "if False:")
    edit(platform, rf"(return not HAS_TRITON) and {architecture} != CpuArchEnum\.X86", r"\1")
    for connector in SITE.glob("vllm/distributed/**/mooncake_connector.py"):
        edit(connector, r"self\.device_id = .+$", "self.device_id = 0")


def use_avx2_only():
    """On a newer CPU, vLLM would look for kernels that are not built here."""
    for module in ("platforms/cpu.py", "v1/attention/backends/cpu_attn.py"):
        edit(SITE / "vllm" / module, r"torch\.cpu\._is_(avx512|amx)\w*_supported\(\)", "False")


def trim_kernels():
    """Leaves out oneDNN, quantization and unused head sizes, which take most of the build time."""
    dispatch = SOURCE / "csrc" / "cpu" / "generate_cpu_attn_dispatch.py"
    edit(dispatch, r"^HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [64, 128]")
    edit(dispatch, r"^HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []")
    run(PYTHON, dispatch, cwd=SOURCE)
    bindings = dispatch.with_name("torch_bindings.cpp")
    edit(bindings, r"^(  // Quantization\n#if \S+ \|\|) defined\(__AVX2__\) \|\|", r"\1")
    edit(bindings, r"^#if !defined\(__x86_64__\) && !defined\(_M_X64\)$", "#if 1")


def compile_kernels():
    torch = SITE / "torch"
    includes = ["csrc", "csrc/cpu", torch / "include", torch / "include/torch/csrc/api/include"]
    defines = ["NDEBUG", "VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2"]
    compiler = [
        *("g++", "-std=c++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"),
        *(f"-D{name}" for name in [*defines, "TORCH_EXTENSION_NAME=_C_AVX2"]),
        *(f"-I{path}" for path in [*includes, sysconfig.get_path("include")]),
    ]
    (SOURCE / "pch.h").write_text("#include <torch/all.h>\n")
    run(*compiler, "-x", "c++-header", "pch.h", "-o", "pch.h.gch", cwd=SOURCE)
    objects = {unit: f"{Path(unit).name}.o" for unit in KERNELS.split()}
    for unit, output in objects.items():
        run(*compiler, "-include", "pch.h", "-c", f"csrc/cpu/{unit}.cpp", "-o", output, cwd=SOURCE)
    run(
        *("g++", "-shared", "-fopenmp", *objects.values(), f"-L{torch / 'lib'}"),
        *("-Wl,-rpath,$ORIGIN/../torch/lib", "-ltorch", "-ltorch_cpu", "-lc10"),
        *("-o", SITE / "vllm" / "_C_AVX2.abi3.so"),
        cwd=SOURCE,
    )
    (SOURCE / "pch.h.gch").unlink()


def download_model():
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


STAGES = [
    install_torch,
    fetch_source,
    install_packages,
    download_model,
    adapt_to_cpu,
    use_avx2_only,
    trim_kernels,
    compile_kernels,
]


def install():
    for stage in STAGES:
        mark = HOME / f".{stage.__name__}-{VERSION}"
        if not mark.exists():
            print(f"vLLM {VERSION}: {stage.__name__.replace('_', ' ')}", flush=True)
            stage()
            mark.touch()


if __name__ == "__main__":
    install()
