"""Runs the chosen checks, each with what it reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from epd_precheck.bandwidth.check import bandwidth
from epd_precheck.checks import accelerator, cuda, cuda_init, kv_transfer, software, system
from epd_precheck.checks.host_memory import host_memory
from epd_precheck.config import Config
from epd_precheck.driver import Driver, NoDriver, read_driver
from epd_precheck.host import Host
from epd_precheck.progress import Progress
from epd_precheck.results import Result, Status


@dataclass
class Run:
    config: Config
    host: Host
    progress: Progress
    # The facts of an earlier run let a container that has no GPU check the rest.
    given_driver: Driver | None = None
    # This is read when the first check needs it.
    driver: Driver | NoDriver | None = None

    def read_driver(self) -> Driver | NoDriver:
        if self.driver is None:
            self.driver = self.given_driver or read_driver(self.host, self.config.driver_timeout)
        return self.driver

    def check(self, names: Iterable[str]) -> dict[str, Result]:
        return {name: self._attempt(name) for name in names}

    def _attempt(self, name: str) -> Result:
        try:
            return _CHECKS[name](self)
        except Exception as error:
            return Result(
                Status.FAIL,
                f"raised {type(error).__name__}",
                detail=f"the check raised {type(error).__name__}: {error}",
                remediation=f"report this as a bug; `--skip {name}` leaves the check out",
                raw={"error": str(error)},
            )
        finally:
            self.progress.clear()


def _cuda_init(run: Run) -> Result:
    if run.given_driver:
        return Result(Status.SKIP, detail="with --driver-facts, no GPU is touched")
    return cuda_init.cuda_init(run.read_driver(), run.host, run.config.driver_timeout)


_CHECKS: dict[str, Callable[[Run], Result]] = {
    "serving_stack": lambda _: software.serving_stack(),
    "uc_manager": lambda _: software.uc_manager(),
    "accelerator_driver": lambda run: accelerator.accelerator_driver(run.read_driver(), run.config),
    "kernel": lambda run: system.kernel(run.host.kernel_release, run.config.kernel_min),
    "memory_shm": lambda run: system.memory_shm(run.host, run.config.shm_min_gib),
    "host_memory": lambda run: host_memory(run.host, run.config.cpu_cache_gib),
    "aio_resources": lambda run: system.aio_resources(
        run.host, run.config.bandwidth.aio_queue_depth
    ),
    "cuda_compatibility": lambda run: cuda.cuda_compatibility(
        run.read_driver(), cuda.image_cuda_version(run.host), run.host
    ),
    "cuda_init": _cuda_init,
    "kv_transfer": lambda run: kv_transfer.kv_transfer(run.config.connectors, run.host),
    "vllm_abort_race": lambda run: software.vllm_abort_race(run.config.connectors),
    "bandwidth": lambda run: bandwidth(
        run.config.mount_path, run.config.bandwidth, run.host, run.progress
    ),
}
