"""The project's jobs. Arguments after `--` go to the command that a job runs."""

import os
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from conformance.api.results import CannotRun
from conformance.trainium import machine
from proofs.vllm_builds import install_vllm
from proofs.vllm_server import Server

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests", "conformance-cpu"]

PROJECT = nox.project.load_toml("pyproject.toml")
TRL = nox.project.load_toml("proofs/trl_releases.toml")
XLA_PYTHONS = ((3, 11), (3, 12), (3, 13))
PRINT_PINS = "from importlib.metadata import version; print(*map(version, ['torch', 'transformers', 'trl']))"


def find_libpython(session: nox.Session) -> None:
    # torch-xla links against libpython, which conda and uv keep off the loader's path.
    folders = [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
    session.env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def install(session: nox.Session, *groups: str, extra: str = "xla") -> None:
    find_libpython(session)
    session.install("-e", f".[{extra}]", *nox.project.dependency_groups(PROJECT, *groups))


def reports(name: str) -> list[str]:
    return [f"--json=reports/{name}.json", f"--junit=reports/{name}.xml", f"--html=reports/{name}.html"]


def check(session: nox.Session, subject: str, *options: str, name: str, statuses: tuple[int, ...] = (0,)) -> None:
    environment = {"PJRT_DEVICE": "CPU" if subject == "xla" else None}
    session.run(
        "grpo-check",
        subject,
        *reports(name),
        *options,
        *session.posargs,
        env=environment,
        success_codes=statuses,
    )


@nox.session(name="conformance-cpu")
def conformance_cpu(session: nox.Session) -> None:
    """Check the static-shape trainer against the reference, on torch-xla's CPU device, or with `compile` on that."""
    if session.posargs[:1] == ["compile"]:
        install(session, extra="neuron")
        check(session, session.posargs.pop(0), name="compile")
        return
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info[:2] not in XLA_PYTHONS:
        session.error(
            "torch-xla needs x86-64 Linux with Python 3.11 to 3.13. "
            "Check the same trainer under torch.compile with `nox -s conformance-cpu -- compile`."
        )
    install(session)
    check(session, "xla", name="xla")
    if not session.posargs:  # In the other topics the reference is its own oracle, and here it runs another way.
        check(session, "reference", "-k", "truncation or offload or sharding or sync/", name="reference")


@nox.session(name="conformance-trainium", venv_backend="none")
def conformance_trainium(session: nox.Session) -> None:
    """Run the whole catalogue on Neuron cores, with the machine's SDK or else the last that trains on XLA."""
    try:
        machine.find_devices()
        installation = machine.find_installation()
    except CannotRun as error:
        session.error(str(error).removesuffix("."))
    folder = session.cache_dir.resolve() / "trainium"
    for command in machine.setup_commands(installation, folder):
        session.run(*command, external=True)
    # The compiler is a program beside the SDK's Python.
    path = os.pathsep.join([str(folder / "bin"), str(Path(installation.python).parent), os.environ["PATH"]])
    command = [str(folder / "bin" / "grpo-check"), "trainium", "--full", *reports("trainium"), *session.posargs]
    libraries = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), installation.libraries_folder]))
    session.run(*command, env={"PATH": path, "LD_LIBRARY_PATH": libraries}, external=True)


@nox.session
def wheel(session: nox.Session) -> None:
    """Build the wheel, install it, and run both commands from a folder that has pytest settings of its own."""
    folder = Path(session.create_tmp()).resolve()
    session.run(nox.virtualenv.UV, "build", "--wheel", "--clear", f"--out-dir={folder / 'dist'}", external=True)
    find_libpython(session)
    session.install("--reinstall-package=grpo-conformance", f"{next(folder.glob('dist/*.whl'))}[xla]")
    session.run("python", "-I", "proofs/installed.py")


@nox.session
def bench(session: nox.Session) -> None:
    """Time TRL, the reference and each back end on the same work, and vLLM's sampling."""
    install(session, extra="neuron" if shutil.which("nvidia-smi") else "xla")
    wants_vllm = "vllm" in session.posargs or "--sides" not in session.posargs
    vllm = ["--vllm", vllm_python(session)] if wants_vllm else []
    session.run("python", "-m", "benchmarks.speed", *vllm, *session.posargs)


def vllm_python(session: nox.Session) -> str:
    try:
        return install_vllm(nox.virtualenv.UV, session.cache_dir.resolve() / "vllm", session.warn)
    except RuntimeError as error:
        session.error(str(error))


@nox.session(name="conformance-vllm")
def conformance_vllm(session: nox.Session) -> None:
    """Run sync/ against real vLLM, on loopback. Or give the URL of a server as the first argument."""
    install(session)

    def check_against(url: str) -> None:
        for subject in ("xla", "reference"):
            check(session, subject, "--vllm", url, "-k", "sync/", name=f"vllm-{subject}")

    if session.posargs and "://" in session.posargs[0]:
        check_against(session.posargs.pop(0))
        return
    model = Path(session.create_tmp(), "served").resolve()
    shutil.rmtree(model, ignore_errors=True)
    session.run("python", "-m", "conformance.sync", str(model))
    with Server(vllm_python(session), str(model), Path("reports/vllm.log")) as server:
        server.wait_until_up()
        check_against(server.url)


@nox.session(name="vllm-crash")
def vllm_crash(session: nox.Session) -> None:
    """Kill a real vLLM server during a sync and during a rollout, and compare with an unbroken run."""
    install(session)
    session.run("python", "-m", "proofs.vllm_crash", vllm_python(session))


@nox.session(name="bench-sync")
def bench_sync(session: nox.Session) -> None:
    """Time the sync of SmolLM2-135M with a real vLLM server."""
    install(session)
    session.run("python", "-m", "benchmarks.sync", vllm_python(session), *session.posargs)


@nox.session(name="conformance-trl")
@nox.parametrize("release", list(TRL["releases"]), ids=list(TRL["releases"]))
def conformance_trl(session: nox.Session, release: str) -> None:
    """Check a release of TRL. The newest must conform but for its known failures, and so pins the reference."""
    environment = TRL["releases"][release]
    # TRL first, so that installing the suite is seen to leave a user's pins alone.
    session.install(f"trl=={release}", *TRL["environments"][environment])
    pins = session.run("python", "-c", PRINT_PINS, silent=True)
    session.install("-e", ".")
    if session.run("python", "-c", PRINT_PINS, silent=True) != pins:
        session.error("Installing the suite moved torch, transformers or TRL.")
    if environment == "newest":
        check(session, "trl", "--known", "trl", name=f"trl-{release}")
        if not session.posargs:
            check(session, "examples/gmpo.py:GMPO", "--known", "trl", "-k", "objective or masks", name="gmpo")
            # This is the one job that has the newest torch.
            check(session, "compile", "--compiler=aot_eager", "-k", "objective/one-step", name="compile-newest")
    else:
        check(session, "trl", name=f"trl-{release}", statuses=(0, 1))
    session.run("python", "-m", "proofs.trl_releases", release)


@nox.session(name="conformance-verl")
def conformance_verl(session: nox.Session) -> None:
    """Check verl's advantage and loss functions."""
    session.install("-e", ".", "verl==0.9.1", "torch==2.9.0")
    check(session, "examples/verl_functions.py:Verl", name="verl")


@nox.session(name="fault-matrix")
def fault_matrix(session: nox.Session) -> None:
    """Run every planted fault against every scenario, and redraw the matrix."""
    install(session)
    session.run("python", "-m", "proofs.fault_matrix", "docs/fault-matrix.svg", *session.posargs)


@nox.session
def mutation(session: nox.Session) -> None:
    """List the mutants of the reference's maths that no scenario catches."""
    install(session)
    session.run("python", "-m", "proofs.mutation", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Test the project's own code."""
    install(session, "test")
    session.run("pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on everything, mypy on the source, and the import rules."""
    install(session, "lint", extra="neuron")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")
