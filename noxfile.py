"""The project's jobs. Arguments after `--` go to the command that a job runs.

There are three tiers: `nox -s quick` for the inner loop, `.ci/run` for each commit, and `nox -s evidence` on demand.
"""

import os
import platform
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import nox

sys.path.insert(0, str(Path(__file__).parent))

from conformance.api.results import CannotRun
from conformance.trainium import machine
from proofs.gpu import has_gpu
from proofs.vllm_builds import install_vllm
from proofs.vllm_server import Server

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests", "conformance-cpu"]

PROJECT = nox.project.load_toml("pyproject.toml")
TRL = nox.project.load_toml("proofs/trl_releases.toml")
PEERS = nox.project.load_toml("proofs/peers/environments.toml")
HAS_XLA = (sys.platform, platform.machine()) == ("linux", "x86_64") and (3, 11) <= sys.version_info[:2] <= (3, 13)
PYTEST_WORKERS = ("--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal")
PRINT_SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"

# Selections of scenarios, by parts of their ids
CORE_SCENARIOS = (
    *("objective/dapo", "objective/lora-kl", "objective/rollout-over-two-steps", "rewards/scale-batch"),
    *("masks/every-stop-token", "sampling/temperature", "resume/lora", "sync/adapter", "graphs/one-bucket"),
)
# In the other topics the reference is its own oracle. In these it runs another way.
REFERENCE_EXTRAS = ("truncation", "offload", "sharding", "sync/")
SERVER_SCENARIOS = "sync/ and not sync/correction"  # The corrections use no server.
# Both trainers talk to vLLM through grpo_runtime. What each does for itself is to name and export its weights.
WEIGHT_EXPORT = ("sync/full", "sync/adapter", "merged", "sync/modules-to-save", "sync/tied", "sync/wrappers")
# The checks of `conformance-gpu`, by the names of their reports
ON_A_GPU = {
    "eager": ["eager"],
    "bf16": ["eager", "--bf16", "-k", "objective/lora-kl or logprobs/"],
    "compile": ["compile", "-k", "objective/one-step or sampling/temperature"],
    "reference": ["reference", "-k", " or ".join(CORE_SCENARIOS)],
    "trl": ["trl", "--known=trl", "-k", "objective/ or logprobs/"],
}


def find_libpython(session: nox.Session) -> None:
    # torch-xla links against libpython, which conda and uv keep off the loader's path.
    folders = [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
    session.env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def use_shared_environment(session: nox.Session, extra: str = "xla" if HAS_XLA else "neuron") -> None:
    """One environment for the jobs that need no pins of their own, so torch is installed and compiled once."""
    folder = session.cache_dir.resolve() / f"shared-{extra}-py{sys.version_info.major}.{sys.version_info.minor}"
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    find_libpython(session)
    session.env["VIRTUAL_ENV"] = str(folder)
    session.env["PATH"] = os.pathsep.join([str(programs), os.environ["PATH"]])
    # uv installs no bytecode, and without a cache of it each of hundreds of processes would compile torch again.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    uv = nox.virtualenv.UV
    if not shutil.which("python", path=programs):
        session.run_install(uv, "venv", "--quiet", "--allow-existing", f"--python={sys.executable}", folder)
    groups = nox.project.dependency_groups(PROJECT, "test", "lint")
    session.run_install(uv, "pip", "install", "--quiet", f"--python={folder}", "-e", f".[{extra}]", *groups)


def run(session: nox.Session, program: str, *arguments: str, **options: Any) -> Any:
    """Older releases of nox do not look for a program on the PATH that a session sets."""
    return session.run(shutil.which(program, path=session.env.get("PATH") or "") or program, *arguments, **options)


def install_the_suite(session: nox.Session) -> None:
    """Beside a trainer, as its user would. Nothing that is installed may move."""

    def pins() -> set[str]:
        return set(
            (session.run(nox.virtualenv.UV, "--quiet", "pip", "freeze", silent=True, external=True) or "").split()
        )

    before = pins()
    session.install("-e", ".")
    if moved := before - pins():
        session.error(f"Installing the suite moved {', '.join(sorted(moved))}.")


def require_xla(session: nox.Session) -> None:
    if not HAS_XLA:
        session.error(
            "torch-xla needs x86-64 Linux with Python 3.11 to 3.13. "
            "Check the same trainer under torch.compile with `nox -s conformance-cpu -- compile`."
        )


def matching(ids: tuple[str, ...]) -> tuple[str, str]:
    return "-k", " or ".join(ids)


def reports(name: str) -> list[str]:
    return [f"--json=reports/{name}.json", f"--junit=reports/{name}.xml", f"--html=reports/{name}.html"]


def check(session: nox.Session, subject: str, *options: str, name: str, statuses: tuple[int, ...] = (0,)) -> None:
    environment = {"PJRT_DEVICE": "CPU" if subject == "xla" else None}
    arguments = [subject, *reports(name), *options, *session.posargs]
    run(session, "grpo-check", *arguments, env=environment, success_codes=statuses)


def run_all(session: nox.Session, commands: list[list[str]]) -> None:
    """Whichever fails, as the hardware may be there only once."""
    failed = []
    for command in commands:
        try:
            run(session, *command, external=True)
        except nox.command.CommandFailed:
            failed.append(shlex.join(command))
    if failed:
        session.error(f"These failed: {'; '.join(failed)}")


def run_linters(session: nox.Session) -> None:
    run(session, "ruff", "check", ".")
    run(session, "ruff", "format", "--check", ".")
    run(session, "mypy")
    run(session, "lint-imports")


@nox.session(venv_backend="none")
def quick(session: nox.Session) -> None:
    """Lint, run the tests that matter most, and check the static-shape trainer on the core scenarios."""
    use_shared_environment(session)
    run_linters(session)
    run(session, "pytest", *PYTEST_WORKERS, "-m", "quick", *session.posargs)
    run(session, "grpo-check", "xla" if HAS_XLA else "eager", *matching(CORE_SCENARIOS), env={"PJRT_DEVICE": "CPU"})


@nox.session(venv_backend="none")
def lint(session: nox.Session) -> None:
    """Run ruff on everything, mypy on the source, and the import rules."""
    use_shared_environment(session)
    run_linters(session)


@nox.session(venv_backend="none")
def tests(session: nox.Session) -> None:
    """Test the project's own code. With --evidence, run the exhaustive tests too."""
    use_shared_environment(session, "xla")
    run(session, "pytest", *PYTEST_WORKERS, *session.posargs)


@nox.session(venv_backend="none")
def quantized(session: nox.Session) -> None:
    """Test QLoRA and 8-bit AdamW. bitsandbytes is kept apart, since every process that has it is slower to start."""
    use_shared_environment(session, "xla")
    folder = session.cache_dir.resolve() / "bitsandbytes"
    session.run_install(
        nox.virtualenv.UV, "pip", "install", "--quiet", "--no-deps", f"--target={folder}", "bitsandbytes"
    )
    run(session, "pytest", "tests/quantized", *session.posargs, env={"PYTHONPATH": str(folder)})


@nox.session(venv_backend="none")
def evidence(session: nox.Session) -> None:
    """Run everything that is too exhaustive for CI. This takes hours."""
    session.notify("tests", ["-m", "evidence"])
    session.notify("conformance-cpu", ["--full"])
    session.notify("conformance-vllm", ["-k", SERVER_SCENARIOS])
    for release in TRL["releases"]:
        session.notify(f"conformance-trl({release})", [])
    for peer in PEERS:
        session.notify(f"conformance-peers({peer})", [])
    session.notify("conformance-stand-in", ["--full"])
    for name in ("conformance-gmpo", "conformance-verl", "explore", "vllm-crash", "vllm-own"):
        session.notify(name, [])
    for name in ("quantized", "mutation", "fault-matrix"):
        session.notify(name, [])


@nox.session(name="conformance-cpu", venv_backend="none")
def conformance_cpu(session: nox.Session) -> None:
    """Check the static-shape trainer against the reference, on torch-xla's CPU device, or with `compile` on that."""
    if session.posargs[:1] == ["compile"]:
        use_shared_environment(session, "neuron")
        check(session, session.posargs.pop(0), name="compile")
        return
    require_xla(session)
    use_shared_environment(session)
    check(session, "xla", name="xla")
    if not session.posargs:
        check(session, "reference", *matching(REFERENCE_EXTRAS), name="reference")


@nox.session(venv_backend="none")
def explore(session: nox.Session) -> None:
    """Draw 2,000 generated cases for TRL and for each of our trainers. Give --explore or --seed to draw others."""
    use_shared_environment(session, "xla")
    for subject, *known in (["trl", "--known=trl"], ["reference"], ["eager"], ["xla"]):
        check(session, subject, *known, "--explore=2000", "-k", "explored", name=f"explore-{subject}")


@nox.session(name="conformance-trainium", venv_backend="none")
def conformance_trainium(session: nox.Session) -> None:
    """Run the whole catalogue on Neuron cores, with the machine's SDK: TorchNeuron, or the XLA stack."""
    try:
        installation = machine.find_installation(wants_native=machine.find_devices().suit_torch_neuron)
    except CannotRun as error:
        session.error(str(error).removesuffix("."))
    folder = session.cache_dir.resolve() / ("torch-neuron" if installation.is_native else "trainium")
    for command in machine.setup_commands(installation, folder):
        session.run(*command, external=True)
    # The compiler is a program beside the SDK's Python.
    path = os.pathsep.join([str(folder / "bin"), str(Path(installation.python).parent), os.environ["PATH"]])
    libraries = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), installation.libraries_folder]))
    session.env.update(PATH=path, LD_LIBRARY_PATH=libraries)
    checks = {"trainium": ["trainium"]}
    if installation.is_native:
        checks["trainium-eager"] = ["eager", "--device=neuron"]
    run_all(
        session, [["grpo-check", *each, "--full", *reports(name), *session.posargs] for name, each in checks.items()]
    )


@nox.session(name="conformance-stand-in", venv_backend="none")
def conformance_stand_in(session: nox.Session) -> None:
    """Test the stand-in for TorchNeuron's device, and check the static-shape trainer on it, eager and compiled.

    With `eager` or `compile` as the first argument, only that is checked. The tests go with `eager`.
    """
    use_shared_environment(session, "neuron")
    subjects = [session.posargs.pop(0)] if session.posargs[:1] in (["eager"], ["compile"]) else ["eager", "compile"]
    if "eager" in subjects:
        run(session, "pytest", "tests/stand_in", *["--evidence"] * ("--full" in session.posargs))
    for subject in subjects:
        check(session, subject, "--device=stand-in", name=f"stand-in-{subject}")


@nox.session(name="conformance-gpu", venv_backend="none")
def conformance_gpu(session: nox.Session) -> None:
    """Check the trainers on a GPU with the kernels that they use there, and time a step beside TRL's."""
    if not has_gpu():
        session.error(
            "There is no GPU here: nvidia-smi lists none, or CUDA_VISIBLE_DEVICES hides them. "
            "`nox -s conformance-stand-in` checks the placement of tensors without one"
        )
    use_shared_environment(session, "neuron")
    checks = [
        ["grpo-check", *each, "--device=cuda", *reports(f"gpu-{name}"), *session.posargs]
        for name, each in ON_A_GPU.items()
    ]
    benchmark = [
        "python",
        "-m",
        "benchmarks.speed",
        "--sides",
        "trl",
        "eager",
        "--bf16",
        "--json=reports/gpu-bench.json",
    ]
    benchmark += ["--works", "long-prompts", "uneven", "long-completions"]
    run_all(session, checks if session.posargs else [*checks, benchmark])


@nox.session
def wheel(session: nox.Session) -> None:
    """Build the wheel, install it, and run its commands from a folder that has pytest settings of its own."""
    folder, python = Path(session.create_tmp()).resolve(), str(shutil.which("python", path=session.bin))
    session.run(nox.virtualenv.UV, "build", "--wheel", "--clear", f"--out-dir={folder / 'dist'}", external=True)
    session.install("--no-deps", "--reinstall-package=grpo-conformance", *map(str, folder.glob("dist/*.whl")))
    # The dependencies are the shared environment's. Python does not follow that one's own .pth to the checkout.
    use_shared_environment(session, "xla")
    shared = run(session, "python", "-c", PRINT_SITE_PACKAGES, silent=True, external=True)
    if site_packages := run(session, python, "-c", PRINT_SITE_PACKAGES, silent=True):  # None with --install-only
        Path(site_packages.strip(), "shared.pth").write_text(shared)
    run(session, python, "-I", "proofs/installed.py")


@nox.session(venv_backend="none")
def bench(session: nox.Session) -> None:
    """Time TRL, the reference and each back end on the same work, and vLLM's sampling."""
    use_shared_environment(session, "neuron" if has_gpu() else "xla")
    wants_vllm = "vllm" in session.posargs or "--sides" not in session.posargs
    vllm = ["--vllm", vllm_python(session)] if wants_vllm else []
    run(session, "python", "-m", "benchmarks.speed", *vllm, *session.posargs)


def vllm_python(session: nox.Session) -> str:
    try:
        return install_vllm(nox.virtualenv.UV, session.cache_dir.resolve() / "vllm", session.warn)
    except RuntimeError as error:
        session.error(str(error))


@nox.session(name="conformance-vllm", venv_backend="none")
def conformance_vllm(session: nox.Session) -> None:
    """Run sync/ and an audit against real vLLM, on loopback. Or give the URL of a server as the first argument.

    The reference runs only the scenarios of exporting weights, unless `-k sync/` is given.
    """
    use_shared_environment(session, "xla")

    def check_against(url: str) -> None:
        check(session, "xla", "--vllm", url, "--full", "-k", SERVER_SCENARIOS, name="vllm-xla")
        check(session, "reference", "--vllm", url, "--full", *matching(WEIGHT_EXPORT), name="vllm-reference")
        run(session, "python", "-m", "proofs.vllm_audit", url)

    if session.posargs and "://" in session.posargs[0]:
        check_against(session.posargs.pop(0))
        return
    model = Path(session.create_tmp(), "served").resolve()
    shutil.rmtree(model, ignore_errors=True)
    run(session, "python", "-m", "conformance.sync", str(model))
    python = vllm_python(session)
    with Server(python, str(model), Path("reports/vllm.log"), takes_adapters=not has_gpu()) as server:
        server.wait_until_up()
        check_against(server.url)
    if has_gpu():  # There LoRA needs 16 bits, so adapters are held to the trainers' own checks and to an audit.
        with Server(python, str(model), Path("reports/vllm-bf16.log"), ("--dtype=bfloat16",)) as server:
            server.wait_until_up()
            run(session, "python", "-m", "proofs.vllm_audit", server.url, "--lora")


@nox.session(name="vllm-crash", venv_backend="none")
def vllm_crash(session: nox.Session) -> None:
    """Kill a real vLLM server during a sync and during a rollout, and compare with an unbroken run."""
    use_shared_environment(session, "xla")
    run(session, "python", "-m", "proofs.vllm_crash", vllm_python(session))


@nox.session(name="vllm-own", venv_backend="none")
def vllm_own(session: nox.Session) -> None:
    """Train on episodes from a real vLLM server that the run starts and stops itself."""
    use_shared_environment(session, "xla")
    run(session, "python", "-m", "proofs.vllm_own_server", vllm_python(session))


@nox.session(name="bench-sync", venv_backend="none")
def bench_sync(session: nox.Session) -> None:
    """Time the sync of SmolLM2-135M with a real vLLM server."""
    use_shared_environment(session, "xla")
    run(session, "python", "-m", "benchmarks.sync", vllm_python(session), *session.posargs)


@nox.session(name="conformance-trl")
@nox.parametrize("release", list(TRL["releases"]), ids=list(TRL["releases"]))
def conformance_trl(session: nox.Session, release: str) -> None:
    """Check a release of TRL. The newest must conform but for its known failures, and so pins the reference."""
    environment = TRL["releases"][release]
    session.install(f"trl=={release}", *TRL["environments"][environment])
    install_the_suite(session)
    if environment == "newest":
        check(session, "trl", "--known", "trl", name=f"trl-{release}")
        if not session.posargs:
            # The shared environment's torch is pinned by torch-xla, and this one's is the newest.
            check(session, "compile", "--compiler=aot_eager", "-k", "objective/one-step", name="compile-newest")
    else:
        check(session, "trl", "--full", "-k", "not generated", name=f"trl-{release}", statuses=(0, 1))
    run(session, "python", "-m", "proofs.trl_releases", release)


@nox.session(name="conformance-gmpo", venv_backend="none")
def conformance_gmpo(session: nox.Session) -> None:
    """Check TRL's GMPO trainer, with its own objective, on the whole catalogue."""
    use_shared_environment(session)
    check(session, "examples/gmpo.py:GMPO", "--known", "trl", name="gmpo")


@nox.session(name="conformance-peers")
@nox.parametrize("peer", list(PEERS), ids=list(PEERS))
def conformance_peers(session: nox.Session, peer: str) -> None:
    """Check another trainer, which must conform but for its known failures, and reproduce each of those.

    With arguments, only the check is run.
    """
    session.env.update(DS_BUILD_OPS="0", PYTHONDONTWRITEBYTECODE="")
    for arguments in PEERS[peer]:
        session.install(*arguments)
    install_the_suite(session)
    check(session, peer, "--known", peer, "--full", name=f"peer-{peer}")
    if session.posargs:
        return
    run(session, "python", "-m", "reproductions", peer)
    run(session, "python", "-m", "proofs.peers", peer)


@nox.session(name="conformance-verl")
def conformance_verl(session: nox.Session) -> None:
    """Check verl's advantage and loss functions."""
    # The torch of the shared environment, which uv links from its cache.
    session.install("-e", ".", "verl==0.9.1", "torch>=2.9,<2.10")
    check(session, "examples/verl_functions.py:Verl", name="verl")


@nox.session(name="fault-matrix", venv_backend="none")
def fault_matrix(session: nox.Session) -> None:
    """Run every planted fault against every scenario, and redraw the matrix."""
    use_shared_environment(session, "xla")
    run(session, "python", "-m", "proofs.fault_matrix", "docs/tables/fault-matrix.svg", *session.posargs)


@nox.session(venv_backend="none")
def mutation(session: nox.Session) -> None:
    """List the mutants of the reference's maths that no scenario catches."""
    use_shared_environment(session, "xla")
    run(session, "python", "-m", "proofs.mutation", *session.posargs)
