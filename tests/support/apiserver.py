"""A real etcd and kube-apiserver on loopback, with RBAC. It needs no root and has no nodes."""

import subprocess

import httpx

from e2e.sandbox import tools
from e2e.sandbox.control_plane import ControlPlane, create_credentials, write_kubeconfig
from e2e.sandbox.host import SandboxError, free_ports, log_tail, wait_for
from e2e.sandbox.kube import Kube
from tests.support.api_reader import ApiReader


class ApiServer(Kube):
    """A context manager. `controllers` adds garbage collection, Deployments, Jobs and the rest."""

    def __init__(self, folder, *, controllers=False):
        self._plane = ControlPlane(folder, "127.0.0.1", *free_ports(3))
        self._controllers = controllers
        self._processes = {}
        self.url = self._plane.url
        super().__init__(self._plane.kubeconfig)

    def __enter__(self):
        create_credentials(self._plane.folder, self._plane.address)
        write_kubeconfig(self.kubeconfig, self.url, self._plane.folder)
        self._reader = ApiReader(self.kubeconfig)
        try:
            self._spawn(self._plane.etcd())
            self.start()
            self.create_namespace("default")
            if self._controllers:
                self.start_controllers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._reader.http.close()
        for name in reversed(list(self._processes)):
            self._kill(name)

    def start(self):
        """Start the API server, on the same port and data as before."""
        self._spawn(self._plane.api_server())
        wait_for(self._is_up, "the API server")

    def stop(self):
        """Kill the API server, as a crash would."""
        self._kill("kube-apiserver")

    def start_controllers(self, *only):
        chosen = ",".join(f"{name}-controller" for name in only) or "*"
        if "kube-controller-manager" not in self._processes:
            flags = f"--controllers={chosen}", "--horizontal-pod-autoscaler-sync-period=1s"
            self._spawn([*self._plane.controller_manager(), *flags])

    def start_scheduler(self):
        self._spawn(self._plane.scheduler())

    def get(self, *args):
        return self._reader.get(*args)

    def is_ready(self):
        try:
            return self._reader.http.get("/readyz", timeout=5).is_success
        except httpx.TransportError:
            return False

    def create_namespace(self, name):
        for path, own in (("namespaces", name), (f"namespaces/{name}/serviceaccounts", "default")):
            reply = self._reader.http.post(f"/api/v1/{path}", json={"metadata": {"name": own}})
            assert reply.is_success or reply.status_code == httpx.codes.CONFLICT, reply.text

    def _is_up(self):
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise SandboxError(f"{name} exited:\n{log_tail(self._log(name))}")
        return self.is_ready()

    def _log(self, name):
        return self._plane.folder / f"{name}.log"

    def _spawn(self, command):
        name, *flags = command
        with self._log(name).open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [tools.kubernetes() / "bin" / name, *flags], env=self.env, stdout=log, stderr=log
            )

    def _kill(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()
