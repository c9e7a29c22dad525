"""What nvidia-smi and npu-smi print."""

H100 = "NVIDIA H100 80GB HBM3, 580.65.06, 9.0\n"
A100 = "NVIDIA A100-SXM4-80GB, 580.65.06, 8.0\n"
T4 = "Tesla T4, 580.65.06, 7.5\n"
MISMATCH = (
    "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 580.65\n"
)
NPU_TABLE = """\
+------------------------------------------------------------------------------------------+
| npu-smi {tool}                   Version: {version}                                       |
+---------------------------+---------------+----------------------------------------------+
| NPU   Name                | Health        | Power(W)    Temp(C)     Hugepages-Usage(page)|
| Chip                      | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)  |
+===========================+===============+==============================================+
| 0     910B3               | OK            | 93.6        40          0    / 0             |
| 0                         | 0000:C1:00.0  | 0           0    / 0          3161 / 65536   |
+===========================+===============+==============================================+
"""
