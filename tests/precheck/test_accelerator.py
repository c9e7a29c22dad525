import pytest

from tests.precheck.support import is_running, wait_until
from tests.support.vendor_tools import A100, H100, MISMATCH, NPU_TABLE, T4

CHECK = "accelerator_driver"


@pytest.mark.parametrize(
    ("output", "status", "value"),
    [
        (H100 * 8, "PASS", "compute_cap=9.0"),
        (A100, "PASS", "compute_cap=8.0"),
        ("NVIDIA B200, 580.65.06, 10.0\n" + H100, "PASS", "compute_cap=9.0"),
        ("NVIDIA RTX PRO 6000, Blackwell, 580.65.06, 12.0\r\n", "PASS", "compute_cap=12.0"),
        ("WARNING: infoROM is corrupted at gpu 0000:18:00.0\n" + H100, "PASS", "compute_cap=9.0"),
        (H100 + T4 + A100, "WARN", "compute_cap=7.5"),
        ("NVIDIA GRID A100D-40C, 580.65.06, [N/A]\n", "WARN", "compute_cap=?"),
        (H100 + "[Unknown Error], [N/A], [N/A]\n", "WARN", "compute_cap=9.0"),
    ],
)
def test_the_weakest_card_decides(machine, output, status, value):
    machine.tool("nvidia-smi", output)
    check = machine.check(CHECK)
    assert (check["status"], check["value"]) == (status, value)
    assert bool(check["remediation"]) == (status == "WARN")


def test_the_fix_names_only_the_old_card(machine):
    machine.tool("nvidia-smi", H100 + T4)
    fix = machine.check(CHECK)["remediation"]
    assert "Tesla T4" in fix
    assert "H100" not in fix


def test_the_capability_floor_can_be_moved(machine):
    machine.tool("nvidia-smi", T4)
    assert machine.check(CHECK, "--cuda-min-compute-cap", "7.5")["status"] == "PASS"


def test_nvidia_smi_is_asked_once_with_the_documented_query(machine):
    machine.script("nvidia-smi", f'echo "$@" >> {machine.bin}/calls; printf "{H100}"')
    machine.run()
    assert (machine.bin / "calls").read_text() == (
        "--query-gpu=name,driver_version,compute_cap --format=csv,noheader,nounits\n"
    )


@pytest.mark.parametrize("exit_code", [0, 15])
def test_a_card_that_left_the_bus_is_a_warning(machine, exit_code):
    lost = "Unable to determine the device handle for GPU1: 0000:2A:00.0: Unknown Error\n"
    machine.tool("nvidia-smi", H100 + lost, exit_code)
    check = machine.check(CHECK)
    assert check["status"] == "WARN"
    assert "0000:2A:00.0" in check["detail"]


@pytest.mark.parametrize(
    ("output", "exit_code", "said", "fix"),
    [
        (MISMATCH, 18, "version mismatch", "reboot"),
        ("No devices were found\n", 6, "No devices", "give this container a GPU"),
        ('Field "compute_cap" is not a valid field to query.\n', 2, "valid field", "upgrade"),
        (
            "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n",
            9,
            "couldn't communicate",
            "reinstall",
        ),
        ("", 0, "no output", "reinstall"),
    ],
)
def test_a_broken_tool_fails_with_its_own_words(machine, output, exit_code, said, fix):
    machine.tool("nvidia-smi", output, exit_code)
    run = machine.run("--json", "--only", CHECK)
    assert (run.code, run[CHECK]["status"]) == (1, "FAIL")
    assert said in run[CHECK]["detail"]
    assert fix in run[CHECK]["remediation"]


def test_no_tool_fails(machine):
    check = machine.check(CHECK)
    assert (check["status"], check["raw"]) == ("FAIL", {"platform": "none"})


def test_a_tool_that_hangs_fails_and_is_ended(machine):
    machine.hanging_tool("nvidia-smi")
    check = machine.check(CHECK, "--config", '{"driver_timeout": 2}')
    assert check["status"] == "FAIL"
    assert "timed out after 2 s" in check["detail"]
    child = int((machine.bin / "child.pid").read_text())
    wait_until(lambda: not is_running(child))


@pytest.mark.parametrize(
    ("version", "labels", "status", "hdk"),
    [
        ("25.5.2", "", "PASS", "25.5.2"),
        ("25.2.1", "", "PASS", "25.2.1"),
        ("25.10.0", "", "PASS", "25.10.0"),
        ("25.3.rc1", "", "PASS", "25.3.rc1"),
        ("25.2.0", "", "WARN", "25.2.0"),
        ("24.1.rc2", "", "WARN", "24.1.rc2"),
        ("25.5.2", "Driver Version : 24.1.0\n", "WARN", "24.1.0"),
        ("24.1.0", "Driver Version: 24.1.0\nHDK Version: 25.3.0\n", "PASS", "25.3.0"),
        ("NA", "", "WARN", "?"),
    ],
)
def test_the_ascend_hdk_must_be_newer_than_the_floor(machine, version, labels, status, hdk):
    machine.tool("npu-smi", NPU_TABLE.format(tool="26.0.0", version=version) + labels)
    check = machine.check(CHECK)
    assert (check["status"], check["value"]) == (status, f"HDK={hdk}")


@pytest.mark.parametrize(("floor", "status"), [("25.2", "WARN"), ("25.1.9", "PASS")])
def test_the_hdk_floor_can_be_moved(machine, floor, status):
    machine.tool("npu-smi", NPU_TABLE.format(tool="25.2.0", version="25.2.0"))
    assert machine.check(CHECK, "--ascend-min-hdk", floor)["status"] == status


def test_a_broken_npu_smi_fails(machine):
    machine.tool("npu-smi", "dcmi module initialize failed. ret is -8005\n", 187)
    check = machine.check(CHECK)
    assert check["status"] == "FAIL"
    assert "-8005" in check["detail"]


def test_a_leftover_nvidia_smi_does_not_hide_ascend_cards(machine):
    machine.tool("nvidia-smi", MISMATCH, 18)
    machine.tool("npu-smi", NPU_TABLE.format(tool="25.5.2", version="25.5.2"))
    assert machine.check(CHECK)["status"] == "PASS"
