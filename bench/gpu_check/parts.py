"""Each part's command, and how it is run and recorded. Nothing here needs the package."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
LIMIT_SECONDS = 8 * 60 - 10

Command = tuple[list[object], dict[str, str]]  # its words, and what it adds to the environment


@dataclass(frozen=True)
class Setting:
    out: Path
    commit: str | None
    rehearse: bool

    @property
    def site(self) -> Path:
        """Where the package is installed, so that the machine's own packages stay as they are."""
        return self.out / "site" if self.rehearse else ROOT / "build/gpu-check"


def _build(setting: Setting, details: Path) -> Command:
    quick = {"GPM_FAST_BUILD_CUDA": "0", "GPM_FAST_CXXFLAGS": "-O0"} if setting.rehearse else {}
    shutil.rmtree(setting.site, ignore_errors=True)  # an older build must not stand in
    setting.site.mkdir(parents=True)
    commit = setting.commit or _output("git", "describe", "--always", "--dirty") or "unknown"
    (setting.site / "commit").write_text(commit, encoding="utf-8")
    kernels = ["cpu"] if setting.rehearse else ["cpu", "cuda"]
    return [sys.executable, "-m", "gpu_check.build", setting.site, *kernels], quick


def _pytest(details: Path, *words: object) -> list[object]:
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={details}"]
    return [sys.executable, "-m", "pytest", *options, *words]


def _suite(setting: Setting, details: Path) -> Command:
    part = ["-k", "worked_example", "-n", 0] if setting.rehearse else ["-n", 8]
    words = _pytest(details, ROOT / "tests", "-m", "not host and not compiles", *part)
    return words, {"GPM_FAST_FORBID_SKIPS": "1", "OMP_WAIT_POLICY": "passive"}


def _sanitized(tool: str, setting: Setting, details: Path) -> Command:
    files = [
        ROOT / "tests" / f"test_{name}.py"
        for name in ("cuda_kernel", "triton", "projection", "moments")
    ]
    cases = (
        "test_cuda_kernel or test_triton or ((flat_buffer or ragged_sizes) and (cuda or triton))"
    )
    cases = f"({cases}) and few_rows" if setting.rehearse else cases
    words = _pytest(details, *files, "-m", "not compiles", "-k", cases)
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
    sanitizer += ["--kernel-name", "kns=project_kernel", "--kernel-name", "kns=moment_"]
    # With torch's cache, a read past a tensor would still be inside an allocation.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "GPM_FAST_FORBID_SKIPS": "1"}
    return words if setting.rehearse else [*sanitizer, *words], environment


def _measured(what: str, setting: Setting, details: Path) -> Command:
    words = [sys.executable, "-m", "gpu_check.measured", what, details]
    if setting.rehearse:
        return [*words, "cpu"], {"TRITON_INTERPRET": "1"}
    return [*words, "cuda"], {}


def _publish(setting: Setting, details: Path) -> Command:
    root = setting.out if setting.rehearse else ROOT
    return [sys.executable, "-m", "gpu_check.publish", setting.out, root], {}


PARTS: dict[str, Callable[[Setting, Path], Command]] = {
    "build": _build,
    "suite": _suite,
    "memcheck": partial(_sanitized, "memcheck"),
    "racecheck": partial(_sanitized, "racecheck"),
    "sweep": partial(_measured, "sweep"),
    "bench": partial(_measured, "bench"),
    "kernels": partial(_measured, "kernels"),
    "bases": partial(_measured, "bases"),
    "publish": _publish,
}


def run_part(name: str, setting: Setting) -> bool:
    setting.out.mkdir(parents=True, exist_ok=True)
    log, details = setting.out / f"{name}.log", setting.out / f"{name}.details"
    details.unlink(missing_ok=True)
    if name not in ("build", "publish") and not (setting.site / "gpm_fast").exists():
        print(f"{name}: there is no build to check; run the part 'build' first")
        return False
    words, added = PARTS[name](setting, details)
    # A contest's cache from an earlier build would choose for this one.
    paths = {"PYTHONPATH": str(setting.site), "GPM_FAST_CACHE_DIR": str(setting.site / "choices")}
    shutil.rmtree(setting.site / "choices", ignore_errors=True)
    print(f"{name}: running; its output goes to {log}", flush=True)
    began = time.monotonic()
    outcome = _execute([str(word) for word in words], os.environ | paths | added, log)
    record = {"outcome": outcome, "seconds": round(time.monotonic() - began)}
    print(f"{name}: {outcome} in {record['seconds']} s", flush=True)
    if outcome != "passed":
        print(*log.read_text(encoding="utf-8", errors="replace").splitlines()[-30:], sep="\n")
    if name != "publish":
        record |= _provenance(setting) | _take_details(details)
        text = json.dumps(record, indent=1) + "\n"
        (setting.out / f"{name}.json").write_text(text, encoding="utf-8")
    return outcome == "passed"


def _execute(words: list[str], environment: dict[str, str], log: Path) -> str:
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                words,
                cwd=ROOT / "bench",
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return f"did not start ({error})"
        try:
            return "failed" if process.wait(LIMIT_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _take_details(path: Path) -> dict[str, object]:
    """From pytest's XML, or from the rows that a measurement had written when it ended."""
    if not path.exists():
        return {}
    text = path.read_text(encoding="utf-8")
    path.unlink()
    if not text.startswith("<?xml"):
        return {"rows": [json.loads(line) for line in text.splitlines()]}
    cases = list(ElementTree.fromstring(text).iter("testcase"))
    bad = [case for case in cases if any(c.tag in ("failure", "error", "skipped") for c in case)]
    return {"tests": len(cases), "not_passed": [case.get("name") for case in bad]}


@cache
def _machine(site: Path) -> dict[str, object]:
    program = (
        f"import json, sys, torch; sys.path.insert(0, {str(site)!r}); "
        "from gpm_fast._machine import hardware, versions; "
        "device = torch.device('cuda' if torch.cuda.is_available() else 'cpu'); "
        "print(json.dumps({'hardware': hardware(device), 'versions': versions()}))"
    )
    found: dict[str, object] = json.loads(_output(sys.executable, "-c", program) or "{}")
    return found


def _provenance(setting: Setting) -> dict[str, object]:
    built = setting.site / "commit"
    return _machine(setting.site) | {
        "nvcc": _output("nvcc", "--version").partition("release ")[2].partition(",")[0],
        "driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "commit": built.read_text(encoding="utf-8") if built.exists() else "none was built",
        "date": time.strftime("%Y-%m-%d"),
        "rehearsal": setting.rehearse,
    }


def _output(*words: str) -> str:
    if not shutil.which(words[0]):
        return ""
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True).stdout.strip()
