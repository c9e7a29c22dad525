"""The sandbox cluster of this checkout, and the incidents that tests can stage on it."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from e2e.sandbox import cgroups, gpus, images, network, tools
from e2e.sandbox.control_plane import ControlPlane, create_credentials, write_kubeconfig
from e2e.sandbox.host import REPO, SandboxError, locked, run, say, wait_for
from e2e.sandbox.isolation import INSIDE, check_prerequisites, environment
from e2e.sandbox.kube import Kube
from e2e.sandbox.namespaces import Namespaces
from e2e.sandbox.node import Node
from e2e.sandbox.supervisor import Services

RELEASE = "elasticpd"
RELEASE_NAMESPACE = "elasticpd-system"
NODES = ("node1", "node2")

_PLANE = ControlPlane(INSIDE / "control", network.CONTROL_IP, 6443, 2379, 2380)
KUBECONFIG_INSIDE = str(_PLANE.kubeconfig)
_AMOUNTS = ("capacity", "allocatable")
_UNREADY_TAINTS = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}


class Sandbox:
    """All state is in the folder and the running processes, so any instance serves."""

    def __init__(self, folder: Path = REPO / ".sandbox") -> None:
        self.folder = folder
        self.kube = Kube(folder / "user/kubeconfig")
        self.namespaces = Namespaces(folder)
        self.cgroup = f"elasticpd-{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
        self._services = Services(folder)

    @cached_property
    def images(self) -> images.Images:
        """Built once for each instance, from the working tree."""
        with locked(tools.TOOLS / "image-build.lock"):
            return images.build()

    def is_up(self) -> bool:
        return self.namespaces.first_process() is not None and self.kube.kubeconfig.exists()

    def up(self) -> None:
        """Start whatever is not running, and give every running node the current images."""
        check_prerequisites()
        # This fetches and builds, before the nodes' threads need the results.
        say(f"The image is {images.PRODUCT_REPOSITORY}:{self.images.product_tag}")
        with locked(tools.TOOLS / "sandbox.lock"):
            if not self.is_up():
                say("Starting the control plane")
                self._erase()
                self._start_control_plane()
            self.start_api_server()
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.start_node, {*NODES, *self.running_nodes()}))
            # Its own proxy lets the machine reach Services whichever nodes are up. kube-proxy
            # insists on the name of some node, which affects only node-local traffic policies.
            self._services.start("kube-proxy", network.kube_proxy(KUBECONFIG_INSIDE, NODES[0]))
            self.kube.create_namespace("default")

    def down(self) -> None:
        """End the cluster and delete its state. The caches in .tools stay."""
        if not self.folder.exists() and not any(map(Path.exists, cgroups.folders(self.cgroup))):
            return
        if os.geteuid() != 0:
            raise SandboxError("The sandbox was started by root; end it with `sudo make down`.")
        self._erase()

    def reset(self) -> None:
        """Undo every staged incident. Workloads stay."""
        self.start_api_server()
        for folder in sorted((self.folder / "nodes").iterdir()):
            if folder.name not in NODES:
                self.remove_node(folder.name)
        for name in NODES:
            self.start_node(name)
            self.set_gpu_health(name, "good")
        self.kube.kubectl("uncordon", *NODES)

    def shell_setup(self) -> str:
        """What to run in a shell, to use kubectl and helm on this cluster."""
        kubeconfig, programs = self.kube.kubeconfig, self.kube.kubeconfig.with_name("bin")
        return (
            f"export KUBECONFIG={shlex.quote(str(kubeconfig))} "
            f'PATH={shlex.quote(str(programs))}:"$PATH"'
        )

    def install_chart(self, *helm_args: str) -> None:
        """Install or upgrade the operator, from the current image, and wait for it."""
        try:
            self.kube.helm(
                *("upgrade", "--install", RELEASE, "helm/elasticpd", "--wait", "--timeout=5m"),
                *("--namespace", RELEASE_NAMESPACE, "--create-namespace"),
                f"--set=image.repository={images.PRODUCT_REPOSITORY},image.pullPolicy=IfNotPresent",
                f"--set-string=image.tag={self.images.product_tag}",
                *helm_args,
            )
        except SandboxError as error:
            # Helm says only that it timed out.
            where = ("--namespace", RELEASE_NAMESPACE)
            pods = self.kube.kubectl("get", "pods", *where, check=False)
            logs = self.kube.kubectl(
                "logs", *where, "--selector=app.kubernetes.io/name", "--tail=20", check=False
            )
            raise SandboxError(f"{error}\n{pods.stdout}{logs.stdout}") from None

    @contextmanager
    def reach(self, address: str, port: int, local_port: int = 0) -> Iterator[str]:
        """Yield a loopback URL for a pod's or a Service's address."""
        with self.namespaces.reach(address, port, local_port) as bound_port:
            yield f"http://127.0.0.1:{bound_port}"

    @contextmanager
    def service_url(
        self, namespace: str, service: str, port: int, local_port: int = 0
    ) -> Iterator[str]:
        """Unlike a port-forward, it goes through the cluster IP, and so outlives any one pod."""
        address = self.kube.get("service", service, "--namespace", namespace)["spec"]["clusterIP"]
        with self.reach(address, port, local_port) as url:
            yield url

    def create_shared_claim(self, namespace: str, name: str) -> Path:
        """Make a ReadWriteMany claim that every node can mount, and return its folder."""
        volume = f"{namespace}-{name}"
        folder = self.folder / "volumes" / volume
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        size = {"storage": "100Gi"}
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        # A volume that was bound to an earlier claim of this name would refuse the new one.
        existing = self.kube.kubectl("get", "pvc", name, "--namespace", namespace, check=False)
        if existing.returncode:
            self.kube.kubectl("delete", "pv", volume, "--ignore-not-found")
        self.kube.apply(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": volume},
                "spec": shared
                | {"capacity": size, "hostPath": {"path": f"{INSIDE}/volumes/{volume}"}},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": name, "namespace": namespace},
                "spec": shared | {"resources": {"requests": size}, "volumeName": volume},
            },
        )
        return folder

    def start_api_server(self) -> None:
        self._services.start("kube-apiserver", _PLANE.api_server())
        with self._pointing_to(self.folder):
            self.kube.wait_until_ready()
        self._services.start("kube-controller-manager", _PLANE.controller_manager())

    def stop_api_server(self) -> None:
        self._services.stop("kube-apiserver")
        # With leader election, as real ones run, it would lose its lease and exit.
        self._services.stop("kube-controller-manager")

    def running_nodes(self) -> list[str]:
        names = (f"node{number}" for number in network.NODE_NUMBERS)
        return [name for name in names if self._services.is_wanted(name)]

    def start_node(self, name: str, health: str | None = None) -> None:
        """Add the node, or boot it again, and wait until it takes pods."""
        node = self._node(name)
        if not self._services.is_wanted(name):
            say(f"Starting {name}")
            if not node.services.is_wanted("containerd"):
                node.create()
            if health:
                node.set_gpu_health(health)
            node.renew_boot_id()
            cgroups.create(node.cgroup)
            self._services.start(name, node.boot_command())
        with self._pointing_to(node.folder):
            self._load_images(node)
            node.services.start("kubelet", node.kubelet(KUBECONFIG_INSIDE))
            self._wait_until_schedulable(node)
        node.services.start("kube-proxy", network.kube_proxy(KUBECONFIG_INSIDE, name))

    def stop_node(self, name: str) -> None:
        """Cut the node's power: its peers and the API server hear nothing more from it."""
        node = self._node(name)
        self._run("sh", "-ec", network.unplug_script(node.number))
        self._services.stop(name)
        cgroups.remove(node.cgroup)

    def remove_node(self, name: str) -> None:
        self.stop_node(name)
        self.kube.kubectl("delete", "node", name, "--ignore-not-found")
        with suppress(FileNotFoundError):
            shutil.rmtree(self._node(name).folder)

    def change_boot_id(self, name: str) -> None:
        """Have the node report a new boot while its pods keep running."""
        node = self._running_node(name)
        node.services.stop("kubelet")
        node.renew_boot_id()
        node.services.start("kubelet", node.kubelet(KUBECONFIG_INSIDE))
        self._wait_until_schedulable(node)

    def set_gpu_health(self, name: str, health: str) -> None:
        """Change what nvidia-smi does on the node, to one of `gpus.HEALTHS`."""
        self._running_node(name).set_gpu_health(health)

    def containers_made(self, name: str) -> list[str]:
        """The name of each container that the node has ever made, by its runtime's own log."""
        log = (self._node(name).folder / "logs/containerd.log").read_text()
        return re.findall(r"CreateContainer within sandbox .*Name:([\w-]+),.* returns", log)

    def _node(self, name: str) -> Node:
        return Node(name, self.folder, self.cgroup)

    def _running_node(self, name: str) -> Node:
        if name not in self.running_nodes():
            raise SandboxError(f"{name} is not a running node")
        return self._node(name)

    def _run(self, *command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run(*self.namespaces.enter(*command), env=environment(), check=check)

    @contextmanager
    def _pointing_to(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            raise SandboxError(f"{error}; the logs are in {folder / 'logs'}") from None

    def _erase(self) -> None:
        self.namespaces.end()
        cgroups.remove(self.cgroup)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)

    def _start_control_plane(self) -> None:
        self._services.create()
        for name in ("nodes", "volumes"):
            (self.folder / name).mkdir(mode=0o700)
        control = self.folder / "control"
        create_credentials(control, network.CONTROL_IP)
        write_kubeconfig(control / "kubeconfig", _PLANE.url, control)
        (control / "Corefile").write_text(network.corefile(KUBECONFIG_INSIDE))
        self.namespaces.start()
        self._services.start("etcd", _PLANE.etcd())
        self._services.start("kube-scheduler", _PLANE.scheduler())
        self._services.start("coredns", ["coredns", f"-conf={_PLANE.folder}/Corefile"])
        self._create_user_folder(self.namespaces.publish(_PLANE.address, _PLANE.port))

    def _create_user_folder(self, api_port: int) -> None:
        folder = self.kube.kubeconfig.parent
        (folder / "bin").mkdir(parents=True)
        for name in ("kubectl", "helm"):
            (folder / "bin" / name).symlink_to(tools.kubernetes() / "bin" / name)
        server = f"https://127.0.0.1:{api_port}"
        write_kubeconfig(self.kube.kubeconfig, server, self.folder / "control")
        # Whoever ran sudo goes on in their own shell.
        for path in (folder, self.kube.kubeconfig):
            os.chown(path, int(os.environ.get("SUDO_UID", 0)), -1)

    def _load_images(self, node: Node) -> None:
        wait_for(lambda: self._run(*node.ctr("version"), check=False).returncode == 0, "containerd")
        rows = map(str.split, self._run(*node.ctr("images", "list")).stdout.splitlines())
        loaded = {row[0]: row[2] for row in rows}
        wanted = self.images.by_name
        stale = {name: im for name, im in wanted.items() if loaded.get(name) != im["digest"]}
        if not stale:
            return
        say(f"Loading images into {node.name}")
        present = self._run(*node.ctr("content", "list", "--quiet")).stdout.split()
        archive = node.folder / "images.tar"
        with archive.open("wb") as stream:
            self.images.layout.export(stale, stream, omit=present)
        self._run(*node.ctr("images", "import", f"{node.inside}/{archive.name}"))
        archive.unlink()

    def _wait_until_schedulable(self, node: Node) -> None:
        def is_schedulable() -> bool:
            found = self.kube.kubectl("get", "node", node.name, "--output=json", check=False)
            if found.returncode:
                return False
            body = json.loads(found.stdout)
            status = body["status"]
            if not gpus.CAPACITY.items() <= status["allocatable"].items():
                patch = json.dumps({"status": dict.fromkeys(_AMOUNTS, gpus.CAPACITY)})
                self.kube.kubectl("patch", "node", node.name, "--subresource=status", "-p", patch)
                return False
            taints = {taint["key"] for taint in body["spec"].get("taints", [])}
            return status["nodeInfo"]["bootID"] == node.boot_id and not taints & _UNREADY_TAINTS

        wait_for(is_schedulable, f"{node.name} to be ready", timeout_s=180, interval_s=1)
