"""The last release, from git history: to be upgraded, and to be measured beside."""

from e2e.sandbox.cluster import RELEASE, RELEASE_NAMESPACE
from e2e.sandbox.host import REPO, run
from e2e.sandbox.images import PRODUCT_REPOSITORY
from e2e.sandbox.oci import tar_of
from e2e.sandbox.tools import TOOLS, cached

COMMIT = "5e7b66b"
REPOSITORY = "sandbox.test/released"
IMAGE = f"{REPOSITORY}:{COMMIT}"
PACKAGES = ("core", "operator", "proxy", "precheck", "lab")


def tree():
    def unpack(folder):
        archive = folder / "tree.tar"
        run("git", "-C", REPO, "archive", f"--output={archive}", COMMIT, "helm", *PACKAGES)
        run("tar", "--extract", f"--file={archive}", f"--directory={folder}")
        archive.unlink()

    return cached(TOOLS / "released", [COMMIT], unpack)


def python_path():
    return ":".join(str(tree() / package) for package in PACKAGES)


def install(site):
    """Replaces the installed chart by the released one, with the released operator and router."""
    folder = tree()
    _load_image(site, folder)
    site.kube.helm("uninstall", RELEASE, "--namespace", RELEASE_NAMESPACE, "--wait")
    site.kube.helm(
        *("install", RELEASE, folder / "helm/elasticpd", "--wait", "--timeout=5m"),
        *("--namespace", RELEASE_NAMESPACE),
        f"--set-string=image.repository={REPOSITORY},image.tag={COMMIT}",
    )


def _load_image(site, folder):
    """The release's packages shadow today's, which saves installing the dependencies again."""
    files = {
        f"opt/released/{path.relative_to(folder / package)}": path.read_bytes()
        for package in PACKAGES
        for path in sorted((folder / package).rglob("*"))
        if path.is_file() and path.suffix != ".pyc"
    }
    images = site.images
    images.by_name[IMAGE] = images.layout.derive(
        images.by_name[f"{PRODUCT_REPOSITORY}:{images.product_tag}"],
        tar_of(files),
        Env=["PATH=/opt/venv/bin:/usr/bin", "PYTHONPATH=/opt/released", "HOME=/tmp", "USER=epd"],
    )
    for node in site.running_nodes():
        site.start_node(node)
